"""Skip-gram over random walks: deepwalk, node2vec and metapath2vec."""
