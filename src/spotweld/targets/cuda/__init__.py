"""The CUDA target: schedulers, emitters, and kernels built by NVRTC."""
