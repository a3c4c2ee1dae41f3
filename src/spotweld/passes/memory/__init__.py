"""Memory planning: when each buffer is allocated, reused and released."""
