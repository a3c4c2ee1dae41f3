"""A module for each way to run a Kernel on a GPU. `registry.py` lists them."""
