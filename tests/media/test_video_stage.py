"""Clips from lazy files, in workers, pools, mix files and the service."""

import json
import subprocess
import sys
import tarfile
from functools import partial

import numpy as np
import pytest
import torch

from streammix import Limits, Loader, Mix, Shards, Stream
from streammix.errors import StorageError
from streammix.storage.ranged_file import RangedFile
from streammix.storage.store import Access, Store
from tests.media.test_video import WHOLE
from tests.service.serving import remote, serving
from tests.support.bucket import Bucket
from tests.support.runs import run_ranks, take
from tests.support.shards import tar_bytes, write_rows
from tests.support.videos import encoded, numbers_in, still, video, write

RANDOM = {"frames": 4, "fps": 5, "start": "random"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    films = [(f"{n}.mp4", video()) if n % 2 else (f"{n}.webm", video("vp9", "webm")) for n in range(6)]
    (folder / "films.tar").write_bytes(tar_bytes(films))
    (folder / "photos.tar").write_bytes(tar_bytes([(f"{n}.png", still(1000 + n)) for n in range(5)]))
    (folder / "large.mp4").write_bytes(video(frame_bytes=25_000))  # which is too large to be fetched whole
    write_rows(folder / "rows", [[{"file": "large.mp4"}]], ".jsonl")
    return folder


def mixed(folder, *, threads=1, **options):
    films = Shards(folder / "films.tar", lazy="mp4;webm").flat_map(lambda one: [one] * 2).shuffle(4)
    sources = {
        "films": films.decode_video("mp4;webm", WHOLE, threads=threads, **RANDOM),
        "photos": Shards(folder / "photos.tar").decode_video("png", WHOLE, **RANDOM),
    }
    return Mix(sources, {"films": 3, "photos": 1}, steps_per_epoch=100, **options)


def shown(batches):
    return [[numbers_in(clip) for clip in batch["video"]] for batch in batches]


def test_clips_and_stills_share_a_batch_and_are_the_same_on_threads(folder):
    with Loader(mixed(folder)) as loader:
        batches = take(loader, 4)
    starts = set()
    for batch, clips in zip(batches, shown(batches), strict=True):
        assert (batch["video"].shape, batch["video"].dtype) == ((4, 4, 3, *WHOLE), torch.uint8)
        assert sorted(np.diff(clips).tolist()) == [[0, 0, 0], *3 * [[6, 6, 6]]]
        starts |= {clip[0] for clip in clips if clip[0] < 1000}
    assert len(starts) > 6  # so the two clips of a video differ
    with Loader(mixed(folder, threads=3)) as loader:
        assert shown(take(loader, 4)) == shown(batches)


def test_a_lazy_file_gives_the_clip_that_its_bytes_give(folder):
    def clips(lazy):
        source = Shards(folder / "films.tar", lazy=lazy).decode_video("mp4;webm", 16, crop="random", **RANDOM)
        return {sample["__key__"]: sample["video"].tolist() for sample in source}

    assert clips("mp4;webm") == clips(None)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_give_the_same_clips_after_their_parent_has_decoded(folder, method):
    with Loader(mixed(folder, lanes=2, threads=2)) as parent:
        expected = shown(take(parent, 2))
        with Loader(mixed(folder, lanes=2, threads=2), num_workers=2, multiprocessing_context=method) as loader:
            assert shown(take(loader, 2)) == expected


def test_the_service_gives_the_same_clips(folder):
    expected, _ = run_ranks(partial(mixed, folder), 2, 2)
    with serving(mixed(folder)) as url:
        served, _ = run_ranks(partial(remote, url, collate_fn=None), 2, 2)
    assert shown(served) == shown(expected)


def test_a_mix_file_names_the_field_that_holds_the_start(tmp_path):
    members = [("a.mp4", video()), ("a.json", json.dumps({"begins": 1.5}).encode())]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    (tmp_path / "mix.toml").write_text("""
        [sources.a]
        urls = "a.tar"
        count = 1
        lazy = "mp4"
        decode = true
        decode_video = [
            { field = "mp4", size = [64, 96], frames = 2, fps = 2.5, start = "json.begins", keep = true },
            { field = "mp4", size = [64, 96], frames = 2, start = "center", to = "overview" },
        ]
    """)
    [batch] = Mix.from_file(tmp_path / "mix.toml")
    assert (numbers_in(batch["video"][0]), numbers_in(batch["overview"][0])) == ([45, 57], [30, 90])


def test_passing_faults_are_retried_and_lasting_ones_are_never_skipped(folder):
    with Bucket(folder) as bucket:

        def clips(fault):
            rows = Shards(folder / "rows", on_error="skip", limits=Limits(retry_seconds=5))
            files = rows.fetch("file", root=bucket.url, lazy=True).map(lambda one: fault() or one)
            return [numbers_in(one["video"]) for one in files.decode_video("file", WHOLE, frames=2)]

        assert clips(lambda: bucket.fail_next(2, "cut")) == [[0, 60]]
        with pytest.raises(StorageError, match="403"):
            clips(lambda: bucket.set(status=403))


class FailingStore(Store):
    """Fails one read, and so leaves FFmpeg every chance to go on without it."""

    def __init__(self, reads_before):
        super().__init__(Access(limits=Limits()))
        self.reads_before = reads_before

    def read(self, file, start, stop):
        self.reads_before -= 1
        if self.reads_before == -1:
            raise StorageError("The bucket is gone.")
        return super().read(file, start, stop)


@pytest.mark.parametrize("container", ["mp4", "mp4 fragments", "mkv"])
def test_a_fault_in_any_read_comes_out_as_it_is(tmp_path, container, capfd):
    (path := tmp_path / "a").write_bytes(video(container=container, frame_bytes=25_000))

    def clips(store):
        samples = Stream([{"mp4": RangedFile(store, store.stat(str(path)))}], split=True)
        return [numbers_in(one["video"]) for one in samples.decode_video("mp4", WHOLE, frames=2, on_error="skip")]

    sound = FailingStore(1000)
    assert clips(sound) == [[0, 60]]
    for reads_before in range(1000 - sound.reads_before):
        with pytest.raises(StorageError, match="The bucket is gone"):
            clips(FailingStore(reads_before))
    assert capfd.readouterr().err == ""


def minute(keyint=60):
    return encoded("h264", tuple(range(1800)), **{"x264-params": f"keyint={keyint}:scenecut=0"})


@pytest.mark.slow
@pytest.mark.parametrize("container", ["mp4", "mp4 index first", "mkv"])
def test_a_short_clip_fetches_little_of_a_long_video_in_few_requests(tmp_path, container):
    film = write(tmp_path / "film", minute(), container, frame_bytes=5000, sound=60).read_bytes()
    members = [member for n in range(12) for member in [(f"{n}.video", film), (f"{n}.txt", b"a film")]]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    with Bucket(tmp_path, latency=0.04, mb_per_s=50) as bucket:
        source = Shards(f"{bucket.url}/a.tar", lazy="video").decode_video(
            "video", WHOLE, frames=16, fps=8, start="random"
        )
        clips = [numbers_in(clip) for batch in Mix([source], [4], until="once") for clip in batch["video"]]
        print(bucket.requests / 12, bucket.bytes_sent / 12 / len(film))
        assert len(clips) == 12 and set(np.diff(clips).flat) == {3, 4}
        assert bucket.bytes_sent / 12 < 0.15 * len(film)
        assert bucket.requests / 12 < 8


MEASURE_MEMORY = """
import sys
import av
from examples.benchmarks.harness import peak_memory, reset_peak_memory
from streammix import Loader, Mix, Shards

films = Shards(sys.argv[1], lazy="mp4")
clips = films.decode_video("mp4", 224, frames=16, fps=8, start="random")
spread = films.decode_video("mp4", 224, frames=16, start="center")
before = reset_peak_memory()
print(len(list(Loader(Mix([clips, spread], [1, 1], steps_per_epoch=1, buffer="128MB")))), peak_memory() - before)
"""


@pytest.mark.slow
def test_memory_stays_within_the_buffer_with_a_video_of_a_gigabyte_and_one_keyframe(tmp_path):
    film = write(tmp_path / "film", minute(keyint="infinite"), frame_bytes=560_000)
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(film, "a.mp4")
    assert film.stat().st_size > 1e9
    film.unlink()
    ran = subprocess.run([sys.executable, "-c", MEASURE_MEMORY, tmp_path / "a.tar"], capture_output=True, text=True)
    (tmp_path / "a.tar").unlink()
    assert ran.returncode == 0, ran.stderr
    batches, megabytes = map(float, ran.stdout.split())
    print(megabytes)
    assert batches == 1 and megabytes < 128 + 4 * 2.4
