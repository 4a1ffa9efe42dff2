# metapath2vec: skip-gram over walks that follow relations in a set order.
# Copy this file and name your own edge files. docs/config.md lists every key.
model: metapath2vec
etype2files:
  user2click2item: ../toy_data/clicks.tsv
  user2buy2item: ../toy_data/buys.tsv
# By default, walks go there and back over each relation, from both ends. To choose:
# meta_path:
#   - user2click2item-item2buy2user
eval: {test: ../toy_data/held_out.tsv, etype: user2buy2item, k: 20}
