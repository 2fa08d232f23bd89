version: 2
base: orin-jp5
summary: Xavier, JetPack 5
chip: Xavier
dla: {softmax: false, exclusive_average: false, sparsity: false, hwc4_row_bytes: 32}
module: {name: agx-xavier, dla_mhz: 1400, dla_memory_factor: 0.67, gpu_factor: 0.3}
rates:  # nobody's measurements. The MACs are the datasheet's peaks, at the share of its peak that Orin reaches in INT8
  dla_mhz: 1400
  dla_macs_per_second: 1.1e+12
  dla_int8_macs_per_second: 2.2e+12
  dla_elements_per_second: 1.1e+10
  dla_int8_elements_per_second: 2.2e+10
  fitted: false
  dla_error: 4
  gpu_error: 4
  cpu_evidence: unknown
