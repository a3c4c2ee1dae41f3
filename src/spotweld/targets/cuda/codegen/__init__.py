"""The emitters, which print a Kernel as CUDA C++."""
