# The modules that --module names. tools/fit_rates.py fits the factors, relative to an AGX Orin.
agx-orin:
  dla_cores: 2
  dla_mhz: 1600  # in MAXN. It is 1369 at 50 W and 30 W, and 614 at 15 W
  dla_fp16_factor: 1
  dla_memory_factor: 1
  gpu_factor: 1
orin-nx:
  dla_cores: 2  # the 8 GB module has one
  dla_mhz: 614  # in MAXN. It is 1229 in MAXN SUPER, the mode in which the factors were measured
  dla_fp16_factor: 2.67
  dla_memory_factor: 0.426
  gpu_factor: 0.411
