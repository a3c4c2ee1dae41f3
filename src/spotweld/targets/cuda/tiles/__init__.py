"""Schedules and emits TileKernels: generated attention."""
