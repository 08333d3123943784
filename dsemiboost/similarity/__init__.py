"""The similarity matrix S: the embedding, the neighbor search, and two layouts of one product."""
