"""Depthwise convolutions with large filters."""
