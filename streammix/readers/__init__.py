"""Raw samples with their positions, from shards, datasets and streams."""
