"""From torch.compile to a Graph."""
