"""A small mix for each way in which a batch can be made up."""

import random

from streammix import Schedule
from tests.service.serving import make_mix


def length(sample):
    return len(sample["txt"])


def fragments(sample):
    text = sample["txt"]
    return [{"__key__": f"{sample['__key__']}+{at}", "txt": text[at : at + 300]} for at in range(0, len(text), 300)]


def tokenise(sample):
    return {"ids": list(sample["txt"][::8]), "labels": list(sample["txt"][::-8])}


def jitter(sample):
    return sample | {"noise": random.random()}


def by_length(source):
    return source.sort_by(length, pool=24).map(jitter)


WEIGHTS = {"counts": None, "weights": [3, 1]}
KINDS = {
    "shuffle": {"stage": lambda source: source.flat_map(fragments).shuffle(20)},
    "sort_by": {"stage": by_length},
    "group_by": {"stage": lambda source: source.group_by(lambda one: (length(one) % 3, "x"), pool=30).decode()},
    "whole": {
        "stage": lambda source: source.map(tokenise).pack_tokens(96, field="ids", also={"labels": -100}, whole=True)
    },
    "batch_length": WEIGHTS | {"stage": by_length, "batch_length": 3000},
    "one_source": WEIGHTS | {"one_source": True, "batch_size": 6},
    "ramp": WEIGHTS | {"weights": Schedule({0: [9, 1], 14: [1, 9]}, ramp=True), "batch_size": 7},
    "long schedule": {"counts": Schedule({step: [1 + step % 5, 3] for step in range(70)})},
}


def mix_of(kind, folder, **options):
    return make_mix(folder, **KINDS[kind] | options)
