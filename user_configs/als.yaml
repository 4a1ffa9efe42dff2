# ALS: weighted least squares for implicit feedback, the fastest ranking model.
# Copy this file and name your own edge files. docs/config.md lists every key.
model: als
etype2files:
  user2click2item: ../toy_data/clicks.tsv
  user2buy2item: ../toy_data/buys.tsv
eval: {test: ../toy_data/held_out.tsv, etype: user2buy2item, k: 20}
