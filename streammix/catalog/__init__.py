"""A source's shards, their index and the facts that planning needs, without torch."""
