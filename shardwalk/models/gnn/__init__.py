"""The torch gradient step, and the parts that it is made of."""
