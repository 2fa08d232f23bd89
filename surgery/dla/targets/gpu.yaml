version: 2
base: orin-jp6
summary: a GPU with TensorRT 10 or later, and no DLA
tensorrt: false
first_release: "10.0"
last_release: "99.0"
chip: ""
max_opset: 22
strongly_typed: true
cache_version: ""
dla: false
parser: {lacks: {add: [DeformConv]}, rtx_limits: true, is_certain: false}  # what any release from 10.0 on lacks
