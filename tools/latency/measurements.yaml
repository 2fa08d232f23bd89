# Latencies that other people measured on Orin boards and published. The rows are model-labelled from those
# publications, and nobody repeated them. Each source is one publisher and board, so its rows are not independent.
#
#   network     a key of NETWORKS in networks.py: the measured architecture, but not the measured file
#   device      dla: built without GPU fallback, with the DLA's own formats at the inputs and outputs
#               dla+gpu: built with GPU fallback
#               gpu: built without the DLA
#   precision   what the engine was built for
#   module      the Jetson module
#   dla_mhz     the DLA's clock
#   assumed     the source gives no clock. It is then the power mode's (1600 at MAXN or where no mode is stated,
#               1369 at 50 W, 614 at 15 W), or the one that the same board showed in another run.
#   ms          the time for one batch on one DLA core or on the GPU, rounded to five digits
#   micro       one layer or a synthetic stack of layers, rather than a whole model
#   gpu         patterns for the nodes that ran on the GPU although the DLA supports them
#   keep_fp16   patterns for the nodes of an INT8 engine that ran in FP16
#
# These kinds of published rows are left out:
#   - networks and batch sizes that networks.py does not rebuild;
#   - near repeats, which would count one result twice: NVIDIA's rows at 30 W and 50 W, and reruns on one core;
#   - GPU runs at 50 W, because that mode lowers the GPU's clock and a row cannot say so;
#   - engines from Q/DQ graphs, and engines that broke into many pieces, as their graphs differ from ours;
#   - DETR in INT8, which was never calibrated, so the precision of its layers is in doubt;
#   - GPU rates of large Softmax layers, which the transfers may have limited.

sources:
  quantization-guide:
    urls:
      - https://github.com/yyshin-katech/embedded-ai-quantization-guide/blob/c042cb1fb3/experiments/stage3_tensorrt/jetson_ondevice/raw/dla_fp16.log
      - https://github.com/yyshin-katech/embedded-ai-quantization-guide/blob/c042cb1fb3/experiments/stage3_tensorrt/jetson_ondevice/raw/dla_int8.log
      - https://github.com/yyshin-katech/embedded-ai-quantization-guide/blob/c042cb1fb3/experiments/stage3_tensorrt/jetson_ondevice/raw/gpu_fp16.log
      - https://github.com/yyshin-katech/embedded-ai-quantization-guide/blob/c042cb1fb3/experiments/stage3_tensorrt/jetson_ondevice/detr/raw/detr_dla_fp16.log
      - https://github.com/yyshin-katech/embedded-ai-quantization-guide/blob/c042cb1fb3/experiments/stage3_tensorrt/jetson_ondevice/detr/raw/detr_gpu_fp16.log
      - https://github.com/yyshin-katech/embedded-ai-quantization-guide/blob/c042cb1fb3/experiments/stage3_tensorrt/jetson_ondevice/results/power_sweep.json
    conditions: >-
      Medians from trtexec with TensorRT 10.3, at MAXN except for one row at 50 W. The clocks were not locked, and the
      DLA's clock at MAXN was read in another run. The INT8 scales were trtexec's placeholders. DETR reached the limit
      of 16 loadables, and had two more outputs than ours.
    rows:
      - {network: resnet50, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, ms: 17.731}
      - {network: resnet50, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, ms: 1.2783}
      - {network: resnet50, device: gpu, precision: fp16, module: agx-orin, ms: 1.0361}
      - {network: detr_800x1066, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, ms: 398.64}
      - {network: detr_800x1066, device: gpu, precision: fp16, module: agx-orin, ms: 13.275}
      - {network: resnet50, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1369, ms: 1.3167}

  nvidia-dla-sw:
    urls:
      - https://github.com/NVIDIA/Deep-Learning-Accelerator-SW/blob/ea61780e41/README.md
    conditions: >-
      TensorRT 8.5 at MAXN and at 15 W, where the memory is probably slower too. NVIDIA gives images per second on both
      cores, so ms is 2000 * batch / rate. The INT8 scales were placeholders. RetinaNet's 264 classes and 9 anchors are
      assumed, and so are the backbone's three outputs.
    rows:
      - {network: retinanet_resnext50, device: dla, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 25.64}
      - {network: retinanet_resnext50, device: dla, precision: int8, module: agx-orin, dla_mhz: 614, assumed: true, ms: 55.56}
      - {network: resnet34_backbone, device: dla, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 7.018}
      - {network: resnet34_backbone, device: dla, precision: int8, module: agx-orin, dla_mhz: 614, assumed: true, ms: 16.53}
      - {network: ssd_resnet34, device: dla, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 24.1}
      - {network: ssd_resnet34, device: dla, precision: int8, module: agx-orin, dla_mhz: 614, assumed: true, ms: 55.56}
      - {network: resnet50_conv_head_b2, device: dla, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 1.964}
      - {network: resnet50_conv_head_b2, device: dla, precision: int8, module: agx-orin, dla_mhz: 614, assumed: true, ms: 3.731}
      - {network: ssd_mobilenet_v1_b2, device: dla, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 1.502}
      - {network: ssd_mobilenet_v1_b2, device: dla, precision: int8, module: agx-orin, dla_mhz: 614, assumed: true, ms: 3.046}

  nvidia-cudla-samples:
    urls:
      - https://github.com/NVIDIA-AI-IOT/cuDLA-samples/blob/dffbd62399/README.md
    conditions: >-
      Medians from trtexec with TensorRT 8.6 and trained INT8 scales, on a board listed as Orin-X with its GPU at 1275
      MHz. The 2.4 ms, with INT8 outputs, is given as approximate. The 4.46 ms has no stated method, and stands beside
      4.0 ms for the engine that has 3.82 ms here.
    rows:
      - {network: yolov5s_672, device: dla, precision: int8, module: agx-orin, dla_mhz: 1331, ms: 3.82, keep_fp16: ["/model.24/m.*/Conv"]}
      - {network: yolov5s_672, device: gpu, precision: int8, module: agx-orin, ms: 1.82}
      - {network: yolov5s_672_b4, device: dla, precision: int8, module: agx-orin, dla_mhz: 1331, ms: 15.17, keep_fp16: ["/model.24/m.*/Conv"]}
      - {network: yolov5s_672_b4, device: gpu, precision: int8, module: agx-orin, ms: 4.99}
      - {network: yolov5s_672, device: dla, precision: int8, module: agx-orin, dla_mhz: 1331, ms: 2.4}
      - {network: yolov5s_672, device: dla, precision: int8, module: agx-orin, dla_mhz: 1331, ms: 4.46, keep_fp16: ["/model.24/m.*/Conv", "/model.23/cv3/*"]}

  nvidia-dla-tutorial:
    urls:
      - https://github.com/NVIDIA-AI-IOT/jetson_dla_tutorial/blob/ee4e0ed3c8/README.md
    conditions: >-
      A log of March 2022 that gives 649.723 batches per second, with placeholder INT8 scales and 2 loadables. It names
      neither the module, the power mode nor the version of TensorRT.
    rows:
      - {network: cifar_cnn_b32, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 1.539}

  utv-yolo11-dla:
    urls:
      - https://github.com/IntelligentSystemsLabUTV/yolo11_dla/blob/d7a9219028/analysis/engine_summary.csv
      - https://github.com/IntelligentSystemsLabUTV/yolo11_dla/blob/d7a9219028/docs/RESULTS.md
      - https://github.com/IntelligentSystemsLabUTV/yolo11_dla/blob/c48444b9dd/tools/DLA-YOLO.md
    conditions: >-
      trtexec with TensorRT 10.3. The YOLO rows are medians at 50 W with unlocked clocks and calibrated INT8 scales. The
      whole YOLO11n made 4 loadables, and its INT8 row includes about 0.5 ms of transfers. The stack has no stated power
      mode, and its stem is inferred from its 30.25 GMAC.
    rows:
      - {network: yolo11n, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1369, assumed: true, ms: 34.199}
      - {network: yolo11n_dla, device: dla, precision: fp16, module: agx-orin, dla_mhz: 1369, assumed: true, ms: 26.816}
      - {network: yolo11n, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1369, assumed: true, ms: 13.068}
      - {network: yolo11n_dla, device: dla, precision: int8, module: agx-orin, dla_mhz: 1369, assumed: true, ms: 3.789}
      - {network: conv256_x8, device: dla, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 101.31, micro: true}
      - {network: conv256_x8, device: gpu, precision: fp16, module: agx-orin, ms: 3.221, micro: true}

  turing-pi-cluster:
    urls:
      - https://github.com/Hi5808/turing-pi-2-5-cluster/blob/d825a6fb06/capability-matrix/data/dla/isolate.json
      - https://github.com/Hi5808/turing-pi-2-5-cluster/blob/ae0cfdf05d/research/jetson-orin/007-dla-concurrency-fragmentation.md
      - https://github.com/Hi5808/turing-pi-2-5-cluster/blob/ae0cfdf05d/research/jetson-orin/003-dla-transformer-offload.md
    conditions: >-
      trtexec means and medians with TensorRT 11.3.0.99, a build that is not public and that put each Add and the
      classifier on the GPU. The Softmax's axis and ResNet's input size are assumed. The two larger Softmax rows come
      from rates, and their shapes from the numbers of heads and tokens.
    rows:
      - {network: conv64_x2, device: dla, precision: fp16, module: orin-nx, dla_mhz: 1228.8, ms: 0.4445, micro: true}
      - {network: conv64_x8, device: dla, precision: fp16, module: orin-nx, dla_mhz: 1228.8, ms: 1.5921, micro: true}
      - {network: conv64_x32, device: dla, precision: fp16, module: orin-nx, dla_mhz: 1228.8, ms: 6.1231, micro: true}
      - {network: conv64_x8_add, device: dla+gpu, precision: fp16, module: orin-nx, dla_mhz: 1228.8, assumed: true, ms: 1.866, micro: true, gpu: ["add*"]}
      - {network: conv_5120_8192, device: dla, precision: fp16, module: orin-nx, dla_mhz: 1228.8, assumed: true, ms: 1.7738, micro: true}
      - {network: conv_5120_8192, device: gpu, precision: fp16, module: orin-nx, ms: 0.8428, micro: true}
      - {network: conv_5120_6400, device: dla, precision: fp16, module: orin-nx, dla_mhz: 1228.8, assumed: true, ms: 1.4313, micro: true}
      - {network: conv_5120_6400, device: gpu, precision: fp16, module: orin-nx, ms: 0.6569, micro: true}
      - {network: conv_6400_5120, device: dla, precision: fp16, module: orin-nx, dla_mhz: 1228.8, assumed: true, ms: 1.4008, micro: true}
      - {network: conv_6400_5120, device: gpu, precision: fp16, module: orin-nx, ms: 0.6646, micro: true}
      - {network: softmax_1x128, device: dla, precision: fp16, module: orin-nx, dla_mhz: 1228.8, assumed: true, ms: 0.0981, micro: true}
      - {network: softmax_1x128, device: gpu, precision: fp16, module: orin-nx, ms: 0.008, micro: true}
      - {network: softmax_128x128, device: dla, precision: fp16, module: orin-nx, dla_mhz: 1228.8, assumed: true, ms: 1.189, micro: true}
      - {network: softmax_512x512, device: dla, precision: fp16, module: orin-nx, dla_mhz: 1228.8, assumed: true, ms: 18.32, micro: true}
      - {network: resnet18, device: dla+gpu, precision: fp16, module: orin-nx, dla_mhz: 1228.8, assumed: true, ms: 7.89, gpu: ["/layer*/Add", "/fc/*"]}
      - {network: resnet18, device: gpu, precision: fp16, module: orin-nx, ms: 0.734}

  branes-graphs:
    urls:
      - https://github.com/branes-ai/graphs/blob/b6c5e829c3/hardware_registry/accelerator/nvidia_dla_orin/calibrations/dla0_fp16_maxn_20260201T142926Z.json
      - https://github.com/branes-ai/graphs/blob/b6c5e829c3/hardware_registry/accelerator/nvidia_dla_orin/calibrations/dla0_int8_maxn_20260201T143247Z.json
    conditions: >-
      Medians between CUDA events with TensorRT 8.5.2 at MAXN, with unlocked clocks and FP32 inputs and outputs. INT8
      was calibrated on noise. The engines of the fc rows had layers on both the DLA and the GPU.
    rows:
      - {network: conv_3_64_k3s1, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 2.4259, micro: true}
      - {network: conv_64_64_k3s1, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.4769, micro: true}
      - {network: conv_64_128_k3s2, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.45091, micro: true}
      - {network: conv_128_256_k3s2, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.41853, micro: true}
      - {network: conv_256_512_k3s2, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.67357, micro: true}
      - {network: conv_64_256_k1s1, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.48109, micro: true}
      - {network: conv_256_64_k1s1, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.47299, micro: true}
      - {network: conv_512_2048_k1s1, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.64083, micro: true}
      - {network: conv_32_64_k5s1, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 2.101, micro: true}
      - {network: depthwise_32_k3s1, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.61517, micro: true}
      - {network: depthwise_64_k3s2, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.23987, micro: true}
      - {network: depthwise_128_k3s1, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.24077, micro: true}
      - {network: depthwise_256_k5s1, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.34499, micro: true}
      - {network: depthwise_512_k3s1, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.23626, micro: true}
      - {network: fc_512_512, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.21581, micro: true}
      - {network: fc_512_1000, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.24406, micro: true}
      - {network: fc_1024_1024, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.25942, micro: true}
      - {network: fc_2048_1000, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.3383, micro: true}
      - {network: fc_2048_2048, device: dla+gpu, precision: fp16, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.47165, micro: true}
      - {network: conv_3_64_k3s1, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.44864, micro: true}
      - {network: conv_64_64_k3s1, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.17187, micro: true}
      - {network: conv_64_128_k3s2, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.17117, micro: true}
      - {network: conv_128_256_k3s2, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.16867, micro: true}
      - {network: conv_256_512_k3s2, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.19315, micro: true}
      - {network: conv_64_256_k1s1, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.27104, micro: true}
      - {network: conv_256_64_k1s1, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.24934, micro: true}
      - {network: conv_512_2048_k1s1, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.19155, micro: true}
      - {network: conv_32_64_k5s1, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.34698, micro: true}
      - {network: depthwise_32_k3s1, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.2687, micro: true}
      - {network: depthwise_64_k3s2, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.16182, micro: true}
      - {network: depthwise_128_k3s1, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.18099, micro: true}
      - {network: depthwise_256_k5s1, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.17824, micro: true}
      - {network: depthwise_512_k3s1, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.16698, micro: true}
      - {network: fc_512_512, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.21168, micro: true}
      - {network: fc_512_1000, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.24915, micro: true}
      - {network: fc_1024_1024, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.24403, micro: true}
      - {network: fc_2048_1000, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.28749, micro: true}
      - {network: fc_2048_2048, device: dla+gpu, precision: int8, module: agx-orin, dla_mhz: 1600, assumed: true, ms: 0.38774, micro: true}
