"""streammix and its peers, each as an endless stream of shuffled batches: lists of 126 samples from two sources.

Only streammix and the zipped webdataset pipelines give exactly 84 + 42; the others draw by weight. LitData, Energon and
Hugging Face's datasets are optional. LitData is installed without its dependencies to keep torchvision out:

    pip install datasets megatron-energon boto3 lightning-utilities obstore requests tifffile
    pip install --no-deps litdata

Imports stand inside the functions, so that a measurement loads only the library that it times.
"""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from .corpus import BATCH, COUNTS, FIELD, corpus, made_once, urls

SHUFFLE_BUFFER = 1000  # samples; what webdataset's and Hugging Face's docs use
LITDATA_COPIES = 10


@dataclass(frozen=True)
class Job:
    data: Path
    kind: str
    workers: int = 0
    base: str | None = None  # the bucket's URL
    buffer: str = "256MB"  # streammix's default

    @property
    def urls(self) -> dict[str, list[str]]:
        return urls(corpus(self.data, self.kind), self.base)


def streammix(job: Job) -> Iterable[list]:
    from streammix import Loader, Mix, Shards

    sources = {name: Shards(shards) for name, shards in job.urls.items()}
    mix = Mix(sources, COUNTS, steps_per_epoch=10**9, collate_fn=list, buffer=job.buffer)
    return Loader(mix, num_workers=job.workers)


def webdataset_source(shards: list[str]):
    import webdataset as wds

    # Filled before the first batch, or the buffer would take every other sample while the clock runs.
    return wds.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(SHUFFLE_BUFFER, initial=SHUFFLE_BUFFER)


def webdataset(job: Job) -> Iterable[list]:
    sources = [webdataset_source(shards) for shards in job.urls.values()]

    def zipped() -> Iterator[list]:
        streams = list(zip(map(iter, sources), COUNTS.values(), strict=True))
        while True:
            yield [sample for stream, wanted in streams for sample in islice(stream, wanted)]

    return in_workers(zipped, job.workers)


def litdata_copy(data: Path, kind: str) -> Path:
    """The corpus in LitData's format, repeated by hard links so that no run pays for the restart at an epoch's end."""

    def make(folder: Path) -> None:
        from litdata import optimize

        for name, shards in urls(corpus(data, kind)).items():
            source = folder / name
            optimize(_read_shard, shards, str(source), chunk_bytes="64MB", num_workers=1, verbose=False)
            index = json.loads((source / "index.json").read_text())
            for number, chunk in enumerate(index["chunks"] * (LITDATA_COPIES - 1), len(index["chunks"])):
                os.link(source / chunk["filename"], source / f"chunk-0-{number}.bin")
                index["chunks"].append(chunk | {"filename": f"chunk-0-{number}.bin"})
            (source / "index.json").write_text(json.dumps(index))

    return made_once(data / f"{kind}-litdata", make)


def litdata(job: Job) -> Iterable[list]:
    from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset

    folder = litdata_copy(job.data, job.kind)
    sources = [StreamingDataset(str(folder / name), shuffle=True) for name in COUNTS]
    mix = CombinedStreamingDataset(sources, weights=list(COUNTS.values()), iterate_over_all=False)
    loader = StreamingDataLoader(mix, batch_size=BATCH, num_workers=job.workers, collate_fn=list, drop_last=True)
    return (batch for _ in count() for batch in loader if len(batch) == BATCH)


def energon_copy(data: Path, kind: str) -> Path:
    """Hard links to the corpus, with what `energon prepare` writes beside them."""

    def make(folder: Path) -> None:
        from megatron.energon import BaseWebdatasetFactory

        for name, shards in urls(corpus(data, kind)).items():
            (folder / name).mkdir()
            names = [Path(shard).name for shard in shards]
            for shard, shard_name in zip(shards, names, strict=True):
                os.link(shard, folder / name / shard_name)
            BaseWebdatasetFactory.prepare_dataset(folder / name, names, split_parts_ratio=[("train", 1)], workers=2)
            crude = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}
            (folder / name / ".nv-meta" / "dataset.yaml").write_text(json.dumps(crude))
        blend = [{"path": name, "weight": weight} for name, weight in COUNTS.items()]
        mix = {"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": {"train": {"blend": blend}}}
        (folder / "mix.yaml").write_text(json.dumps(mix))

    return made_once(data / f"{kind}-energon", make)


def energon(job: Job) -> Iterable[list]:
    from megatron import energon as me

    @me.stateless
    def cook(sample: dict) -> dict:
        return dict(sample)

    class Raw(me.TaskEncoder):
        decoder = None
        cookers = (me.Cooker(cook),)

        def batch(self, samples: list) -> list:
            return samples

    dataset = me.get_train_dataset(
        energon_copy(job.data, job.kind) / "mix.yaml",
        worker_config=me.WorkerConfig(rank=0, world_size=1, num_workers=job.workers),
        batch_size=BATCH,
        shuffle_buffer_size=100,
        max_samples_per_sequence=100,
        task_encoder=Raw(),
    )
    return me.get_loader(dataset)


def huggingface(job: Job) -> Iterable[list]:
    from datasets import interleave_datasets, load_dataset
    from torch.utils.data import DataLoader

    sources = [
        load_dataset("webdataset", data_files=shards, split="train", streaming=True).decode(False)
        for shards in job.urls.values()
    ]
    weights = [wanted / BATCH for wanted in COUNTS.values()]
    mix = interleave_datasets(sources, weights, seed=0).shuffle(seed=0, buffer_size=SHUFFLE_BUFFER).repeat(None)
    return DataLoader(mix, batch_size=BATCH, num_workers=job.workers, collate_fn=list)


def _read_shard(path: str) -> Iterator[dict]:
    import webdataset as wds

    for sample in wds.WebDataset(path, shardshuffle=False, workersplitter=None, nodesplitter=None):
        yield {field: sample[field] for field in ("__key__", *FIELD.values(), "cls") if field in sample}


def in_workers(batches, workers: int) -> Iterable[list]:
    from torch.utils.data import DataLoader, IterableDataset

    class Batches(IterableDataset):
        def __iter__(self) -> Iterator[list]:
            return batches()

    # collate_fn=list spares each batch the walk of torch's default_convert.
    return DataLoader(Batches(), batch_size=None, num_workers=workers, collate_fn=list)
