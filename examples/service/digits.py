"""The mix that the replicas serve: streammix serve examples/service/digits.py:mix"""

from pathlib import Path

from streammix import Mix, Shards

SHARDS = Path(__file__).resolve().parents[2] / "shards"  # on a cluster, use a bucket's URL

sources = {name: Shards(SHARDS / name).decode(only="cls").decode_image("png", 8) for name in ("handwritten", "printed")}
mix = Mix(sources, {"handwritten": 32, "printed": 16}, steps_per_epoch=100)
