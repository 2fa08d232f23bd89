version: 1
base: orin-jp7
summary: the Windows-on-ARM DLA
tensorrt: "11.4"
never_shipped: []
chip: ""
dla: {max_batch: 1, gpu_fallback: false, ops_known: false, int8: false}
