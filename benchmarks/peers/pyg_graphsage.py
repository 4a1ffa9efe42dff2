"""PyTorch Geometric's GraphSAGE on sampled neighbours, with our loss, batch and fan-out.

Only training is timed. It prints one JSON object.
"""

import json
import sys
import time

import numpy as np
import torch
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import SAGEConv

GROUP, DIM, ALPHA = 512, 64, 0.3

train_path, test_path = sys.argv[1:3]
epochs, batch, fan_out, threads = map(int, sys.argv[3:7])
temperature, rate = map(float, sys.argv[7:])
torch.set_num_threads(threads)
train, test = (torch.from_numpy(np.loadtxt(p, dtype=np.int64).T) for p in (train_path, test_path))
users, nodes = int(train[0].max()) + 1, int(train.max()) + 1
graph = Data(edge_index=torch.cat([train, train.flip(0)], 1).contiguous(), num_nodes=nodes)
loader, careful = (NeighborLoader(graph, [count]) for count in (fan_out, 3 * fan_out))
table, conv = torch.nn.Embedding(nodes, DIM, sparse=True), SAGEConv(DIM, DIM, bias=False)
torch.nn.init.normal_(table.weight, std=0.1)
torch.nn.init.eye_(conv.lin_l.weight)
torch.nn.init.zeros_(conv.lin_r.weight)
optimisers = [
    torch.optim.SparseAdam(table.parameters(), rate, (0.9, 0.99)),
    torch.optim.Adam(conv.parameters(), rate / 20),
]
steps = epochs * (train.shape[1] // batch)
schedules = [
    torch.optim.lr_scheduler.LambdaLR(one, lambda step: min(1, 3 * (1 - step / steps)))
    for one in optimisers
]


def encode(wanted: torch.Tensor, sampler: NeighborLoader) -> torch.Tensor:
    """Each node is sampled around once, and only those nodes get an output."""
    sample = sampler(wanted)
    x = table(sample.n_id)
    return torch.lerp(conv((x, x[: len(wanted)]), sample.edge_index), x[: len(wanted)], ALPHA)


started = time.perf_counter()
for _ in range(epochs):
    for picked in torch.randperm(train.shape[1]).split(batch)[: steps // epochs]:
        negatives = torch.randint(users, nodes, (1, batch))
        wanted, places = torch.cat([train[:, picked], negatives]).unique(return_inverse=True)
        units = functional.normalize(encode(wanted, loader))
        sources, targets, others = units.index_select(0, places.flatten()).view(3, -1, GROUP, DIM)
        sources = sources / temperature
        hits = (sources * targets).sum(2)
        loss = (torch.logaddexp((sources @ others.mT).logsumexp(2), hits) - hits).mean()
        loss.backward()
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
seconds = time.perf_counter() - started

with torch.no_grad():
    vectors, total = encode(torch.arange(nodes), careful), 0.0
    vectors /= vectors.norm(dim=1, keepdim=True).sqrt()
    for first in range(0, users, 2048):
        scores = vectors[first : min(first + 2048, users)] @ vectors[users:].T
        seen, held = (e[:, (e[0] >= first) & (e[0] < first + len(scores))] for e in (train, test))
        scores[seen[0] - first, seen[1] - users] = -torch.inf
        found = (scores.topk(20).indices[held[0] - first] == (held[1] - users)[:, None]).any(1)
        total += float((found / torch.bincount(held[0])[held[0]]).sum())
print(json.dumps({"seconds": seconds, "recall": total / len(test[0].unique())}))
