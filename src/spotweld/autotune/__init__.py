"""Autotuning of kernel schedules, merges and GEMMs. `choosing.choose` serves all three."""
