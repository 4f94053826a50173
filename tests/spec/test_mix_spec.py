import dataclasses
import inspect

import numpy as np
import pytest
from msgspec.structs import replace

from streammix import Mix
from streammix.cli.plan.outline import outline_of_file
from streammix.errors import ConfigError
from streammix.mix import lane_factory_of
from streammix.spec.mix_spec import MixSpec
from streammix.spec.mixfile import read_mix_file
from streammix.spec.planning import SourceTraits, build_plan
from tests.support.shards import write_source

SOURCE = '\n[sources.a]\nurls = "a"\n'


def test_mix_and_its_spec_have_the_same_options_and_defaults():
    parameters = inspect.signature(Mix).parameters
    of_mix = {name: parameters[name].default for name in parameters.keys() - {"sources", "collate_fn"}}
    assert {field.name: field.default for field in dataclasses.fields(MixSpec) if field.name != "names"} == of_mix


def test_numpy_integers_reach_the_plan_as_plain_ones():
    spec = MixSpec(("a",), [4], seed=np.int64(1), lanes=np.int32(2), steps_per_epoch=np.int64(3))
    plan = build_plan(spec, {"a": SourceTraits()})
    assert [(type(n), n) for n in (plan.seed, plan.lanes, plan.steps_per_epoch)] == [(int, 1), (int, 2), (int, 3)]


@pytest.mark.parametrize(
    "text",
    [
        'seed = 3\nlanes = 2\nbuffer = "1MB"\nuntil = "shortest"' + SOURCE + "count = 2",
        'until = "once"' + SOURCE + "count = 2",
        'until = "once"' + SOURCE + 'count = 2\non_error = "skip"',
        'until = "once"' + SOURCE + "count = 2\nindex = false",
        'until = "once"\none_source = true\nbatch_size = 2' + SOURCE,
        "batch_length = 5000\nsteps_per_epoch = 3" + SOURCE + 'decode = true\nsort_by = "cls"',
    ],
)
def test_the_plan_command_and_mix_make_the_same_plan_of_a_file(tmp_path, text):
    write_source(tmp_path / "a", [8])
    (tmp_path / "mix.toml").write_text(text)
    plan = lane_factory_of(Mix.from_file(tmp_path / "mix.toml")).plan
    assert outline_of_file(read_mix_file(tmp_path / "mix.toml")).plan == replace(plan, sources={})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('until = "once"\nsteps_per_epoch = 3' + SOURCE + "count = 2", "Leave steps_per_epoch out"),
        ("pad = false" + SOURCE + "count = 2", 'together with until="once"'),
        ("batch_length = 9" + SOURCE, "has no sort_by"),
        ("global_batch_size = 5" + SOURCE + "count = 2", "whole batches of 2"),
        (
            'until = "once"\npad = false' + SOURCE + 'count = 2\n[sources.b]\nurls = "a"\ncount = 1\n'
            "[[schedule]]\nstep = 1\ncounts = { b = 1 }",
            "falls to 0 for good",
        ),
    ],
)
def test_the_plan_command_and_mix_refuse_a_file_in_the_same_words(tmp_path, text, message):
    write_source(tmp_path / "a", [8])
    (tmp_path / "mix.toml").write_text(text)
    with pytest.raises(ConfigError, match=message) as by_mix:
        Mix.from_file(tmp_path / "mix.toml")
    with pytest.raises(ConfigError) as by_command:
        outline_of_file(read_mix_file(tmp_path / "mix.toml"))
    assert str(by_command.value) == str(by_mix.value)
