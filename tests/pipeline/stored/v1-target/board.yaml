version: 1
base: orin-jp6
summary: Orin NX, with no ReduceMax
dla:
  max_loadables: 8
  reduce_max: false
parser:
  lacks: {add: [Mish]}
rates:
  round_trip_seconds: 0.3e-3
