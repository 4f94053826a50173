"""Which ranks see each other's notes after torchrun has restarted a job."""

import pytest
from torch.distributed import HashStore

from streammix.runtime.job_store import JobStore


@pytest.fixture
def rank_after(monkeypatch):
    store = HashStore()

    def make(rank, restarts, nodes):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        monkeypatch.setenv("GROUP_WORLD_SIZE", str(nodes))
        return JobStore(store, rank, world_size=2)

    return make


def test_on_one_node_an_attempt_does_not_see_the_one_before(rank_after):
    rank_after(0, restarts=0, nodes=1).set("note", b"old")
    assert not rank_after(1, restarts=1, nodes=1).has("note")


def test_nodes_meet_though_only_the_one_that_failed_has_counted_the_restart(rank_after):
    rank_after(0, restarts=1, nodes=2).set("note", b"new")
    assert rank_after(1, restarts=0, nodes=2).get_present(["note"]) == {"note": b"new"}
