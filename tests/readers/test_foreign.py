"""Real webdataset pipelines and Hugging Face datasets, mixed with shards."""

import json

import datasets
import pytest
import webdataset as wds
from datasets.distributed import split_dataset_by_node

from streammix import Loader, Mix, Shards, Stream
from streammix.errors import ConfigError, SampleError
from tests.support.runs import assert_resumes_at_every_step, keys_of, take
from tests.support.shards import write_source
from tests.support.states import opened


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """48 samples each in `shards/`, `wds/` and `rows/`, in four files."""
    folder = tmp_path_factory.mktemp("foreign")
    for name in ("shards", "wds"):
        write_source(folder / name, [12] * 4, payload=(20, 40))
    (folder / "rows").mkdir()
    for file in range(4):
        rows = [{"__key__": f"row-{file}-{row}", "tokens": [file, row] * (row % 3 + 1)} for row in range(12)]
        (folder / "rows" / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def pipeline(folder, **options):
    return wds.WebDataset(f"{folder}/wds/{{000..003}}.tar", **{"shardshuffle": False} | options)


def rows(folder, streaming=True):
    kind = datasets.IterableDataset if streaming else datasets.Dataset
    return kind.from_json(sorted(map(str, (folder / "rows").iterdir())), cache_dir=str(folder / "cache"))


def mix_of(source, count=4, **options):
    return Mix([source], [count], steps_per_epoch=5, collate_fn=list, **options)


def view(batch):
    return keys_of([batch])


@pytest.mark.parametrize(
    ("split", "start"), [(True, "fork"), (False, "fork"), pytest.param(False, "spawn", marks=pytest.mark.slow)]
)
def test_two_workers_serve_every_sample_of_every_kind_once_a_pass(folder, split, start):
    sources = {
        "shards": Shards(folder / "shards"),
        "pipeline": Stream(pipeline(folder, shardshuffle=4).shuffle(10).decode().map(lambda one: one), split=split),
        "streaming": Stream(rows(folder).shuffle(seed=1, buffer_size=8, max_buffer_input_shards=1), split=split),
        "table": rows(folder, streaming=False),
    }
    mix = Mix(sources, [4, 4, 4, 4], steps_per_epoch=12, collate_fn=list)
    with Loader(mix, num_workers=2, multiprocessing_context=start) as loader:
        first, second = list(loader), list(loader)

    for name in sources:
        assert len(set(keys_of(first, name))) == 48
        assert sorted(keys_of(first, name)) == sorted(keys_of(second, name))
        assert keys_of(first, name) != keys_of(second, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda folder, rank: Stream(pipeline(folder, shardshuffle=4, seed=rank).shuffle(10), split=True),
        lambda folder, rank: Stream(pipeline(folder, nodesplitter=wds.split_by_node), split=True),
        lambda folder, rank: Stream(pipeline(folder, nodesplitter=wds.split_by_node, shardshuffle=4), split=False),
        lambda folder, rank: Stream(split_dataset_by_node(rows(folder), rank, 2), split=False),
    ],
    ids=["pipeline seeded apart", "pipeline with a node splitter", "pipeline splits itself", "rows split by node"],
)
def test_two_ranks_of_two_workers_share_a_pass_across_a_resume(folder, monkeypatch, make):
    keys = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        with Loader(mix_of(make(folder, rank)), num_workers=2) as loader:
            keys += keys_of(take(loader, 3))
            loader.load_state_dict(loader.state_dict())
            keys += keys_of(take(loader, 3))

    assert len(set(keys)) == len(keys) == 48


@pytest.mark.parametrize(
    ("make", "lanes"),
    [
        (lambda folder: Stream(pipeline(folder, shardshuffle=4).shuffle(10), split=False), 1),
        (lambda folder: Stream(pipeline(folder, shardshuffle=4, detshuffle=True), split=True), 2),
        (lambda folder: Stream(rows(folder), split=False), 1),
        (lambda folder: Stream(rows(folder).filter(lambda row: len(row["tokens"]) > 2), split=True), 2),
        (lambda folder: rows(folder, streaming=False), 2),
    ],
    ids=["pipeline", "detshuffle", "streaming", "filtered streaming", "table"],
)
@pytest.mark.filterwarnings("error:.*the stream")
def test_they_resume_at_every_step(folder, make, lanes):
    source = make(folder)

    # Hugging Face's state keeps a stale field after a load, so only the batches can be compared.
    assert_resumes_at_every_step(lambda: Loader(mix_of(source, 11, lanes=lanes)), 6, view, same_states=False)


def test_packed_rows_of_a_streaming_dataset_resume_at_every_step(folder):
    packed = Stream(rows(folder).take(6), split=True).pack_tokens(3, field="tokens")

    assert_resumes_at_every_step(lambda: Loader(mix_of(packed, 1)), 10, lambda batch: batch[0]["tokens"].tolist())


def test_a_streaming_datasets_own_state_is_stored(folder):
    loader = Loader(mix_of(Stream(rows(folder), split=True)))
    take(loader, 4)

    assert '"shard_idx": 1' in json.dumps(opened(loader.state_dict()))


def test_a_resume_does_not_lose_a_streaming_datasets_shuffle_buffer(folder):
    source = Stream(rows(folder).shuffle(seed=1, buffer_size=16), split=True)

    with pytest.warns(UserWarning, match="shuffle buffer"):
        assert_resumes_at_every_step(lambda: Loader(mix_of(source, 11)), 3, view, same_states=False)


def test_rows_that_are_split_by_node_are_not_split_again(folder):
    with pytest.raises(ConfigError, match=r"split it twice.*split=False"):
        take(Loader(mix_of(Stream(split_dataset_by_node(rows(folder), 0, 2), split=True), rank=0, world_size=2)), 1)


def test_a_worker_that_gets_no_file_says_so(folder):
    one_file = datasets.Dataset.from_dict({"n": [1, 2]}).to_iterable_dataset()

    with Loader(mix_of(Stream(one_file, split=False)), num_workers=2) as loader, pytest.raises(SampleError) as caught:
        take(loader, 2)
    assert "Use fewer workers, or split=True" in str(caught.value)


def test_the_users_pipeline_is_left_as_it_was(folder):
    original = pipeline(folder, shardshuffle=4, detshuffle=True).shuffle(10)
    before = [(stage, dict(getattr(stage, "kw", {})), getattr(stage, "epoch", None)) for stage in original.pipeline]
    take(Loader(mix_of(Stream(original, split=True))), 1)

    assert [(stage, getattr(stage, "kw", {}), getattr(stage, "epoch", None)) for stage in original.pipeline] == before
