"""The persistent, warp-specialised GEMM for sm_90."""
