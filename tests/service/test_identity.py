import inspect
import logging
import operator
import os
import re
import shutil
import subprocess
import sys
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Self

import numpy as np
import pytest
import torch

from streammix import IndexedShards, Limits, Mix, Schedule, Shards, Stream
from streammix.mix import lane_factory_of
from streammix.runtime.function_digest import digest_of
from streammix.service.identity import identity_of
from tests.service import stored_mixes
from tests.service.serving import make_mix


def id_of(folder, stage=lambda source: source, tag=""):
    return identity_of(lane_factory_of(make_mix(folder, stage=stage)), tag)


def defined(code, name="f", **values):
    exec(code, scope := {"__name__": "recipe", "lru_cache": lru_cache, **values})
    return scope[name]


class Longer:
    __slots__ = ("least",)

    def __init__(self, least):
        self.least = least

    def __call__(self, sample):
        return len(sample["txt"]) > self.least


def holding(value):
    return lambda source: source.map(lambda sample: (sample, value))


def of_code(code, **values):
    return lambda n: lambda source: source.select(defined(code.replace("N", str(n)), **values))


VARIED = {
    "image spec": lambda n: lambda s: s.decode(["rgb8", "torchl"][n]),
    "only": lambda n: lambda s: s.decode(only=["cls", "txt"][n]),
    "allow_pickle": lambda n: lambda s: s.decode(allow_pickle=bool(n)),
    "image size": lambda n: lambda s: s.decode_image("png", 8 + n),
    "image scale": lambda n: lambda s: s.decode_image("png", 8, crop="random", scale=(0.5, 1 - n / 4)),
    "separator": lambda n: lambda s: s.pack_tokens(8, field="ids", separator=[None, 0][n]),
    "whole": lambda n: lambda s: s.pack_tokens(8, field="ids", whole=bool(n)),
    "pad_token": lambda n: lambda s: s.pack_tokens(8, field="ids", whole=True, pad_token=n),
    "also": lambda n: lambda s: s.pack_tokens(8, field="ids", also={"labels": -n}),
    "shuffle": lambda n: lambda s: s.flat_map(list).shuffle(8 + n),
    "shuffle beside a pool": lambda n: lambda s: s.flat_map(list).shuffle(8 + n).sort_by(len, pool=20),
    "length": lambda n: lambda s: s.sort_by([len, id][n]),
    "key": lambda n: lambda s: s.group_by(lambda one: len(one) + n),
    "pool": lambda n: lambda s: s.group_by(len, pool=[None, 4096][n]),
    "rule": lambda n: lambda s: [s.sort_by, s.group_by][n](len),
    "to_tuple": lambda n: lambda s: s.to_tuple("ab"[n]),
    "generator": lambda n: lambda s: s.decode(only=iter(["ab"[n]])),
    "joined source's stage": lambda n: lambda s: s.join(s.decode(only="ab"[n])),
    "missing": lambda n: lambda s: s.join(s, missing=["keep", "raise"][n]),
    "held source": lambda n: lambda s: holding(s.decode(only="ab"[n]))(s),
    "rename": lambda n: lambda s: s.rename(**{"ab"[n]: "txt"}),
    "map_dict": lambda n: lambda s: s.map_dict(txt=[bytes.upper, bytes.lower][n]),
    "on_error": lambda n: lambda s: s.map(dict, on_error=[None, "skip"][n]),
    "rng": lambda n: lambda s: s.map(lambda one, rng=None: one, rng=bool(n)),
    "class": lambda n: lambda s: s.map([dict, list][n]),
    "getter": lambda n: lambda s: s.map(operator.itemgetter("ab"[n])),
    "partial": lambda n: lambda s: s.map(partial(dict, x=n)),
    "object": lambda n: lambda s: s.select(Longer(n)),
    "method": lambda n: lambda s: s.select(Longer(n).__call__),
    "keyword's default": of_code("def f(one, *, least=N): return len(one) > least"),
    "global in a comprehension": of_code("G = N\ndef f(one): return [G for _ in one]"),
    "helper's global": of_code("G = N\ndef g(): return G\ndef f(one): return g()"),
    "cached helper": of_code("@lru_cache\ndef g(): return N\ndef f(one): return g()"),
    "class's code": of_code("class C:\n def __call__(self, one): return N\nf = C()"),
    "class's constant": of_code("class C:\n least = N\ndef f(one): return C.least"),
    "array": lambda n: holding(np.array([1, n])),
    "tensor": lambda n: holding(torch.tensor([n], dtype=torch.bfloat16)),
    "module of torch": lambda n: holding(torch.nn.Sequential(torch.nn.AvgPool2d(2 + n))),
    "pattern": lambda n: holding(re.compile("ab"[n]).match),
    "ufunc": lambda n: holding([np.sin, np.cos][n]),
    "namespace": lambda n: holding(SimpleNamespace(size=n)),
    "set": lambda n: holding({b"0", n}),
}


@pytest.mark.parametrize("name", VARIED)
def test_the_id_follows_each_argument(folder, name):
    assert id_of(folder, VARIED[name](0)) == id_of(folder, VARIED[name](0)) != id_of(folder, VARIED[name](1))


def test_the_id_follows_the_tag_and_the_sources_options(folder):
    options = [{}, {"shuffle": False}, {"on_error": "skip"}, {"fields": "txt"}, {"fields": "cls"}]
    options += [{"index": False}, {"limits": Limits(image_pixels=9)}]
    ids = [identity_of(lane_factory_of(Mix([Shards(folder / "a", **one)], [1], steps_per_epoch=9))) for one in options]
    ids += id_of(folder), id_of(folder, tag="v1"), id_of(folder, tag="v2")
    assert len(set(ids)) == len(ids)


def test_the_id_follows_how_an_epoch_ends(folder):
    options = [{}, {"until": "shortest"}, *({"until": "once", "pad": pad} for pad in (None, True, False))]
    assert len({identity_of(lane_factory_of(Mix([Shards(folder / "a")], [1], **one))) for one in options}) == len(
        options
    )


def test_the_id_follows_the_rule_for_a_batch(folder):
    entries, weights = {0: [1, 1], 9: [3, 1]}, {"weights": [1, 1], "batch_size": 4}
    options = [
        weights,
        weights | {"one_source": True},
        weights | {"one_source": True, "batch_size": 5},
        weights | {"batch_length": 5000},
        weights | {"batch_length": 6000},
        *(weights | {"weights": Schedule(entries, ramp=ramp)} for ramp in (False, True)),
    ]
    mixes = [make_mix(folder, None, lambda source: source.sort_by(len), **one) for one in options]
    assert len({identity_of(lane_factory_of(mix)) for mix in mixes}) == len(options)


@pytest.mark.parametrize("kind", [Shards, IndexedShards, Stream])
def test_every_stage_is_recorded_for_the_id(kind):
    methods = {name: one for name, one in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")}
    stages = {name: one for name, one in methods.items() if inspect.signature(one).return_annotation is Self}
    assert "map" in stages
    assert [name for name, one in stages.items() if not hasattr(one, "__wrapped__")] == []


@pytest.mark.parametrize(
    ("name", "stored"),
    [("digits", "c7d66935cc2e1f41"), ("built_in_stages", "eacac37fe4e767c7"), ("without_padding", "b8c1b962c5f273e6")],
)
def test_an_id_never_changes_since_stored_cursors_hold_it(name, stored):
    assert identity_of(lane_factory_of(getattr(stored_mixes, name)())) == stored


def test_our_internal_names_do_not_count():
    def internal(module, kind, field, value):
        code = f"class {kind}:\n def __init__(self): self.{field} = {value}\ndef make_{kind}(): pass"
        exec(code, scope := {"__name__": module})
        return digest_of([scope[kind](), scope[kind], scope[f"make_{kind}"]])

    assert internal("streammix.a", "A", "x", 1) == internal("streammix.b.c", "B", "y", 1)
    assert internal("streammix.a", "A", "x", 1) != internal("streammix.a", "A", "x", 2)
    assert internal("recipe", "A", "x", 1) != internal("recipe", "B", "x", 1)


@pytest.mark.slow
def test_the_id_follows_a_compiled_tokenizers_vocabulary(folder):
    from tokenizers import Tokenizer, models

    def id_with(words):
        return id_of(
            folder, holding(Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "a")).encode)
        )

    assert id_with("abcdef") == id_with("abcdef") != id_with("abcdfe")


def test_the_id_leaves_out_what_replicas_may_differ_in(folder, tmp_path):
    def stage(n):
        held = [logging.getLogger(str(n)), np.random.default_rng(), tmp_path / str(n) / "vocab.json"]
        held += dict(sorted({"a": 1, "b": 2}.items(), reverse=bool(n))), held
        return lambda source: holding(held)(source.decode(threads=1 + n))

    shutil.copytree(folder, tmp_path / "moved")
    assert id_of(folder, stage(0)) == id_of(tmp_path / "moved", stage(1))


@pytest.mark.slow
def test_the_id_is_the_same_in_other_processes(folder):
    code = (
        "from pathlib import Path; from tests.service.test_identity import *; "
        f"print([id_of(Path({str(folder)!r}), vary(0)) for vary in VARIED.values()])"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
