version: 2
base: orin-jp6
summary: Orin NX 8 GB
module: {name: orin-nx, dla_cores: 1}
rates:
  dla_layer_seconds: 1.0e-5
  least_gpu_price: 20
