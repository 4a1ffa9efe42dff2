import torch


class Gated(torch.nn.Module):
    """Each node decides how much of each relation's mean to take."""

    def __init__(self, dim, relations, layers):
        super().__init__()
        self.gates = torch.nn.ModuleList(torch.nn.Linear(dim, dim) for _ in range(relations))

    def forward(self, x, layers):
        for layer in layers:
            out = x[: layer.size]
            for gate, around in zip(self.gates, layer.relations, strict=True):
                taken = gate(x[around.nodes]).sigmoid() * around.mean(x)
                out = out.index_add(0, around.nodes, taken)
            x = out
        return x
