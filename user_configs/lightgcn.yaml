# LightGCN: vectors smoothed over the graph, trained to rank each user's items.
# Copy this file and name your own edge files. docs/config.md lists every key.
model: lightgcn
etype2files:
  user2click2item: ../toy_data/clicks.tsv
  user2buy2item: ../toy_data/buys.tsv
# With no `epochs`, the run finds its own length on a validation split.
eval: {test: ../toy_data/held_out.tsv, etype: user2buy2item, k: 20}
