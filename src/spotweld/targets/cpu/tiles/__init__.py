"""Runs a TileKernel on the CPU."""
