"""From Kernels to machine code. What both targets share is at this level."""
