import threading
import time
from contextlib import ExitStack

import pytest

from streammix import Limits, Loader, Mix, RemoteMix
from streammix.errors import ConfigError, SampleError, StorageError
from streammix.randomness import aside
from tests.service.serving import batches_of, make_mix, metric, nobody, opened, port_of, relay, remote, serving
from tests.support.runs import take

ONE_TRY = Limits(retry_seconds=0)


def bulky(source):
    """So that few batches wait in a socket."""
    return source.map(lambda one: one | {"filler": bytes(50_000)})


@pytest.mark.slow
def test_lanes_are_spread_and_those_of_a_dead_replica_are_spread_again(folder):
    local = make_mix(folder, stage=bulky, lanes=6)
    with ExitStack() as first, serving(local) as second, serving(local) as third:
        urls = [first.enter_context(serving(local)), second, third]
        with Loader(remote(urls)) as loader, Loader(local) as expected:
            assert take(loader, 6) == take(expected, 6)
            assert [metric(url, "open_streams") for url in urls] == [2, 2, 2]
            first.close()
            steps = 6
            while metric(second, "open_streams") + metric(third, "open_streams") < 6:
                assert take(loader, 6) == take(expected, 6)
                steps += 6
            assert metric(second, "open_streams") == 3
            assert loader.stats()["a/samples"] == 5 * steps
            assert loader.state_dict() == expected.state_dict()


@pytest.mark.slow
def test_a_replica_that_is_away_or_full_is_named_and_passed_over(folder, url, caplog):
    local = make_mix(folder)
    with nobody() as away, serving(local, streams=1) as full, opened(full, "/v1/stream"):
        assert batches_of(remote([away, full, url], limits=ONE_TRY), 3) == batches_of(local, 3)
        assert f"leaves the replica {away}" in caplog.text
        assert f"leaves the replica {full}: status 503" in caplog.text
        with pytest.raises(StorageError, match=f"{away}: .*refused.*{full}: .*--max-streams"):
            batches_of(remote([away, full], limits=ONE_TRY), 1)


@pytest.mark.slow
@pytest.mark.parametrize(("pause", "why"), [(5, "timed out"), (0.02, "too slow")], ids=["silent", "trickling"])
def test_a_lane_leaves_a_connection_that_stalls(folder, url, pause, why, caplog):
    held = bytearray()

    def slowed(data, sent):
        if sent < 20_000:
            return data
        time.sleep(pause)
        held.extend(data)
        return bytes([held.pop(0)])

    with relay(url, slowed) as stalling:
        got = batches_of(remote([stalling, url], limits=Limits(stall_seconds=1.5, retry_seconds=0)), 30)
    assert got == batches_of(make_mix(folder), 30)
    assert why in caplog.text


class Gated:
    """A dataset. What it holds is no part of the id."""

    def __init__(self):
        self.wait = lambda: None

    def __len__(self):
        return 50

    def __getitem__(self, index):
        self.wait()
        return index


def gated_mix(dataset):
    return Mix([dataset], [1], collate_fn=list)


@pytest.mark.slow
def test_a_lane_leaves_a_replica_that_lives_but_makes_no_batch(caplog):
    hung, gate = Gated(), threading.Event()

    def wait():
        with aside():  # the other replica runs in this process, and needs the generators
            gate.wait(60)

    with serving(gated_mix(hung)) as stuck, serving(gated_mix(Gated())) as sound:
        hung.wait = wait
        got = batches_of(remote([stuck, sound], limits=Limits(stall_seconds=1.5, retry_seconds=0)), 3)
        gate.set()
    assert got == batches_of(gated_mix(Gated()), 3)
    assert "too slow in coming" in caplog.text


def test_a_lane_leaves_a_replica_that_has_lost_its_storage(folder, tmp_path, url):
    (link := tmp_path / "mount").symlink_to(folder)

    def keys(batches):
        return [[sample["__key__"] for sample in batch] for batch in batches]

    with serving(make_mix(link)) as unmounted:
        link.unlink()
        assert keys(batches_of(remote([unmounted, url]), 3)) == keys(batches_of(make_mix(folder), 3))
        with pytest.raises(StorageError, match=f"{unmounted}: .*not found"):
            batches_of(remote(unmounted), 1)


def test_a_bad_sample_is_not_tried_at_other_replicas(folder):
    bad = batches_of(make_mix(folder), 2)[1][0]["__key__"]
    local = make_mix(folder, stage=lambda source: source.select(lambda one: 1 / (one["__key__"] != bad)))
    with serving(local) as first, serving(local) as second:
        with pytest.raises(SampleError) as caught:
            batches_of(remote([first, second]), 2)
        assert (caught.value.source, caught.value.key, metric(second, "batches_total")) == ("a", bad, 0)


def test_replicas_of_different_mixes_are_refused_and_one_that_changes_is_left(folder, url, caplog):
    local = make_mix(folder)
    with serving(local, tag="v2") as tagged, serving(local) as sidecar:
        for urls in [url, tagged], [tagged, url, sidecar]:
            with pytest.raises(ConfigError, match=f"must serve the same mix.*{tagged} has '"):
                RemoteMix(urls)
    with serving(local) as swapped:
        mix = remote([swapped, url])
    with serving(make_mix(folder, seed=1), port=port_of(swapped)):
        assert batches_of(mix, 3) == batches_of(local, 3)
        assert f"leaves the replica {swapped}: This server has another mix" in caplog.text


def flipping(place, times):
    def flipped(data, sent):
        if not (sent <= place < sent + len(data) and times):
            return data
        times.pop()
        return data[: place - sent] + bytes([data[place - sent] ^ 1]) + data[place - sent + 1 :]

    return flipped


def test_a_damaged_answer_is_asked_for_again_and_then_an_error(folder, url):
    expected = batches_of(make_mix(folder), 6)
    with relay(url, flipping(12_000, once := [1])) as shaky:
        assert batches_of(remote(shaky), 6) == expected
    assert not once
    with relay(url, flipping(2_000, [1] * 99)) as broken, pytest.raises(StorageError, match="damaged each time"):
        batches_of(remote(broken), 1)
    with (
        relay(url, lambda data, _: data.replace(b'"steps_per_epoch":10', b'"steps_per_epoch":11')) as broken,
        pytest.raises(StorageError, match="damaged each time: the description"),
    ):
        remote(broken)


def test_an_oversized_answer_is_an_error_whose_remedy_works(folder, url):
    with pytest.raises(StorageError, match=r"limit is 1,000.*member_bytes"):
        batches_of(remote(url, limits=Limits(member_bytes=1000)), 1)
    assert batches_of(remote(url, limits=Limits(member_bytes="1MB")), 1) == batches_of(make_mix(folder), 1)


def test_a_list_must_hold_addresses(url):
    for urls, message in ([], "empty list"), ([url, "localhost:1"], "must be a server's address"):
        with pytest.raises(ConfigError, match=message):
            RemoteMix(urls)
