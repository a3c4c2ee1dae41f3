"""Runs Plans: building, caching, and the executor."""
