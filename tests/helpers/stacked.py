"""A model of repeated blocks."""

from torch import nn


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(x).relu()


class Model(nn.Module):
    def __init__(self, layers=3):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Linear(8, 2)

    def encode(self, x):
        return x + 1

    def forward(self, x):
        x = self.encode(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def is_symbolic(graph):
    return any(size.symbols for node in graph.nodes for size in node.shape)
