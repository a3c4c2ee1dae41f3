"""The cache on disk, and the parallel builds that fill it."""
