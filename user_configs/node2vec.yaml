# node2vec: DeepWalk with walks that lean towards returning, or towards roaming.
# Copy this file and name your own edge files. docs/config.md lists every key.
model: node2vec
etype2files:
  user2click2item: ../toy_data/clicks.tsv
  user2buy2item: ../toy_data/buys.tsv
p: 1.0   # lower: return more often
q: 0.5   # lower: roam further
eval: {test: ../toy_data/held_out.tsv, etype: user2buy2item, k: 20}
