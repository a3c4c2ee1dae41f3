"""The CPU target: C++ with explicit vectors, on the OpenMP threads that torch uses."""
