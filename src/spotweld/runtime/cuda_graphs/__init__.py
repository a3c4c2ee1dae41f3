"""Captures sections of a Plan as CUDA graphs, and replays them."""
