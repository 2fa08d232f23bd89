version: 2
base: orin-jp7
summary: the Windows-on-ARM DLA
tensorrt: "11.4"
never_shipped: []
chip: ""
dla: {max_batch: 1, gpu_fallback: false, ops_known: false, int8: false}
module: {name: spark, dla_cores: 1}
rates: {fitted: false, dla_error: 4, gpu_error: 4, cpu_evidence: unknown}  # nothing is published, so these are an AGX Orin's
