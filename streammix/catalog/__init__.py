"""A source's shards, their index and what planning needs to know of them, without torch."""
