"""Graph-to-Graph passes."""
