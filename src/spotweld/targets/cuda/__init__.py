"""The CUDA target: three schedulers, and kernels built by NVRTC."""
