"""Fusion: from a Graph to stages, and from groups of stages to Kernels."""
