"""PyTorch Geometric's LightGCN with the paper's settings, until it reaches a recall or a time cap.

Only training is timed. It prints one JSON object.
"""

import json
import sys
import time

import numpy as np
import torch
from torch_geometric.nn import LightGCN
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor

BATCH = 2048

train_path, test_path, wanted, cap, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
train, test = (torch.from_numpy(np.loadtxt(p, dtype=np.int64).T) for p in (train_path, test_path))
users, nodes = int(train[0].max()) + 1, int(train.max()) + 1
# Normalised once and held as CSR, which is the library's fastest form on a CPU.
edges, weights = gcn_norm(torch.cat([train, train.flip(0)], 1), None, nodes, add_self_loops=False)
graph = to_torch_csr_tensor(edges, weights, size=(nodes, nodes))
model = LightGCN(nodes, embedding_dim=64, num_layers=3, normalize=False)
optimiser = torch.optim.Adam(model.parameters(), lr=0.001)


@torch.no_grad()
def recall() -> float:
    vectors, total = model.get_embedding(graph), 0.0
    for first in range(0, users, 2048):
        scores = vectors[first : min(first + 2048, users)] @ vectors[users:].T
        seen, held = (e[:, (e[0] >= first) & (e[0] < first + len(scores))] for e in (train, test))
        scores[seen[0] - first, seen[1] - users] = -torch.inf
        hits = (scores.topk(20).indices[held[0] - first] == (held[1] - users)[:, None]).any(1)
        total += float((hits / torch.bincount(held[0])[held[0]]).sum())
    return total / len(test[0].unique())


seconds, steps, reached = 0.0, 0, 0.0
while seconds < float(cap) and reached < float(wanted):
    for picked in torch.randperm(train.shape[1]).split(BATCH):
        started = time.perf_counter()
        positives = train[:, picked]
        negatives = torch.stack([positives[0], torch.randint(users, nodes, (len(picked),))])
        pairs = torch.cat([positives, negatives], 1)
        optimiser.zero_grad()
        ranks = model(graph, pairs).chunk(2)
        model.recommendation_loss(*ranks, node_id=pairs.unique(), lambda_reg=1e-4).backward()
        optimiser.step()
        seconds, steps = seconds + time.perf_counter() - started, steps + 1
        if seconds >= float(cap):
            break
    reached = recall()
print(json.dumps({"seconds": seconds, "steps": steps, "recall": reached}))
