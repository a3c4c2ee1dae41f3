"""Collectives: their buffers, their cost, and overlapping them with computing."""
