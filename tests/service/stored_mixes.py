"""The mixes behind the stored cursors. Their ids rest on the code of these functions, so it must not change."""

from pathlib import Path

from streammix import IndexedShards, Mix, Shards

DIGITS = Path(__file__).parents[2] / "shards"


def digits():
    sources = {"written": Shards(DIGITS / "handwritten", index=False), "printed": Shards(DIGITS / "printed")}
    return Mix(sources, {"written": 4, "printed": 2}, steps_per_epoch=100, buffer="1MB")


def is_odd(sample):
    return sample["cls"] % 2


def tokenise(sample):
    return sample | {"ids": list(sample["png"])}


def built_in_stages():
    written = Shards(DIGITS / "handwritten", index=False, fields="png;jpg cls").decode("rgb8", only="PNG cls")
    sources = {"written": written.to_tuple("png", "cls"), "printed": IndexedShards(DIGITS / "printed").decode()}
    return Mix(sources, [4, 2], steps_per_epoch=100, buffer="1MB")


def users_stages():
    printed = Shards(DIGITS / "printed", on_error="skip").decode(only=["cls"]).select(is_odd).map(tokenise)
    return Mix([printed.pack_tokens(50, field="ids", separator=0), range(9)], [3, 1], steps_per_epoch=100)
