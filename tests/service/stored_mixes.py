"""The mixes behind the stored cursors. They must stay as they are."""

from pathlib import Path

from streammix import IndexedShards, Mix, Schedule, Shards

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


def without_padding():
    written = Shards(DIGITS / "handwritten", index=False, shuffle=False).decode_image("png", 4, flip=True)
    printed = Shards(DIGITS / "printed").decode("l8").rename(image="png")
    return Mix([written, printed], [3, 1], until="once", pad=False, buffer="1MB")


def copies(sample, rng, *, most=5):
    return [sample | {"__key__": f"{sample['__key__']}-{copy}"} for copy in range(2 + rng.integers(most))]


def users_flat_map():
    return Mix([Shards(DIGITS / "printed").flat_map(copies, rng=True)], [3], steps_per_epoch=100)


def size_of(sample):
    return len(sample["png"])


def users_pools():
    written, printed = Shards(DIGITS / "handwritten", index=False), Shards(DIGITS / "printed")
    sources = [source.sort_by(size_of, pool=16) for source in (written, printed)]
    weights = Schedule({0: [3, 1], 50: [1, 3]}, ramp=True)
    return Mix(sources, weights=weights, batch_length=600, steps_per_epoch=100, buffer="1MB")
