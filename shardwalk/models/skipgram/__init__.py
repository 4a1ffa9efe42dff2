"""deepwalk, node2vec and metapath2vec: skip-gram with negative sampling over random walks."""
