"""The work of `streammix shard`."""
