"""Pure functions from a Graph to a Plan. pipeline.py lists them in order."""
