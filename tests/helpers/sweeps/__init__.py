"""Long comparisons with eager. `python tests/helpers/sweep.py --help` runs them; CI runs slices."""
