"""examples/trainers/torchtitan_loader.py, on torchtitan's own base class, config and microbatch."""

import importlib
import os
import sys
from types import ModuleType
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.examples.trainers.launch import ROOT
from tests.support.ranks import on_ranks

INSTALLED = ROOT / "build/torchtitan"
MIX_FILE = """
steps_per_epoch = 2
batch_size = 1
global_batch_size = 4
lanes = 2
[sources.web]
urls = "web.bin"
tokens = { length = 8, dtype = "uint16", separator = 0, targets = "targets" }
weight = 1
"""


def import_example():
    """Only in a forked rank. torchtitan's own loader is stubbed, since its models need a later torch."""
    sys.path.insert(0, str(INSTALLED))
    package = ModuleType("torchtitan.components.data")
    package.__path__ = [str(INSTALLED / "torchtitan/components/data")]
    sys.modules[package.__name__] = package
    for name in "grain", "grain.python", f"{package.__name__}.collators", f"{package.__name__}.dataset":
        sys.modules[name] = MagicMock()
    return importlib.import_module("examples.trainers.torchtitan_loader")


def serve(rank, ranks, folder, microbatches, load=False):
    example = import_example()
    config = example.MixDataLoader.Config(mix_file=str(folder / "mix.toml"))
    sizes = {"max_context_length": 8, "num_tokens_per_microbatch": 16}
    loader = config.build(dp_world_size=ranks, dp_rank=rank, tokenizer=None, **sizes)
    if load:
        dcp.load({"dataloader": loader}, checkpoint_id=folder / "checkpoint")
    served = []
    for _, microbatch in zip(range(microbatches), loader, strict=False):
        inputs = microbatch.to_input_dict("cpu")
        assert {value.shape for value in inputs.values()} == {(16,)}
        is_last = inputs["input"] == 0
        assert torch.equal(inputs["labels"], torch.where(is_last, -100, (inputs["input"] + 1) % 997))
        assert torch.equal(inputs["positions"].view(2, 8)[:, 0], torch.zeros(2, dtype=torch.int64))
        assert (microbatch.loss_token_counts, microbatch.routing_token_counts.tolist()) == (16 - is_last.sum(), [16])
        served.append(inputs["input"].tolist())
    dcp.save({"dataloader": loader}, checkpoint_id=folder / "checkpoint")
    loader.close()
    return served


@pytest.mark.slow
def test_it_serves_shifted_flat_microbatches_and_resumes_on_other_ranks(tmp_path):
    if not (INSTALLED.exists() or os.environ.get("CI")):
        pytest.skip("`make environments` installs torchtitan")
    (np.arange(1, 3989) % 997).astype("uint16").tofile(tmp_path / "web.bin")
    (tmp_path / "mix.toml").write_text(MIX_FILE)
    [unbroken] = on_ranks(1, serve, 1, tmp_path, 10)
    before = [batch for step in zip(*on_ranks(2, serve, 2, tmp_path, 3), strict=True) for batch in step]
    [after] = on_ranks(1, serve, 1, tmp_path, 4, True)
    assert before + after == unbroken
