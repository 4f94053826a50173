"""Jobs whose ranks are not the ones that the data would be split among."""

import json
import multiprocessing
import pickle

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler

from streammix import FixedCountSampler, Loader, Mix, Stream
from streammix.errors import ConfigError

USES = {
    "loader": lambda **ranks: Loader(Mix([range(8)], [2], collate_fn=list, **ranks)),
    "plain DataLoader": lambda **ranks: DataLoader(Mix([range(8)], [2], collate_fn=list, **ranks), batch_size=None),
    "sampler": lambda **ranks: FixedCountSampler([8], [2], **ranks),
    "source": lambda **ranks: DataLoader(Stream(range(8), split=True, **ranks), batch_size=2, collate_fn=list),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "HOROVOD_SIZE", "PMIX_RANK"])
def test_a_launcher_without_a_process_group_is_refused_and_each_remedy_works(monkeypatch, use, name):
    alone = list(USES[use]())
    monkeypatch.setenv(name, "2")
    with pytest.raises(ConfigError, match=f"{name}=2 says .* Pass rank= and world_size=, or world_size=1"):
        list(USES[use]())
    assert list(USES[use](world_size=1)) == alone
    assert len(list(USES[use](rank=1, world_size=2))) == 2
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(list(USES[use]())) == 2


@pytest.mark.parametrize("use", USES)
def test_one_task_in_a_larger_slurm_allocation_is_alone(monkeypatch, use):
    for name, value in {"SLURM_NTASKS": "4", "SLURM_NPROCS": "4", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert len(list(USES[use]())) == 4
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    assert len(list(USES[use]())) == 4


def test_samplers_that_were_told_their_ranks_need_nothing_more(monkeypatch):
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    sampler = FixedCountSampler([DistributedSampler(range(4), num_replicas=2, rank=1, shuffle=False)], [2])
    assert list(sampler) == [[(0, 1), (0, 3)]]


def test_a_loader_that_served_before_the_ranks_were_known_is_refused_until_it_is_reset(monkeypatch):
    loader = USES["loader"]()
    next(iter(loader))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match=r"began as rank 0 of 1.* now rank 1 of 2.*reset\(\)"):
        next(iter(loader))
    loader.reset()
    assert list(loader) == list(USES["loader"]())


def in_a_job(folder, world_size, work):
    """What `work()` returns on each of so many forked ranks."""

    def main(rank):
        dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=world_size)
        (folder / f"{rank}.json").write_text(json.dumps(work()))
        dist.barrier()

    ranks = [multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in range(world_size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(300)
        process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world_size)]


def outcome(batches):
    try:
        return list(batches)
    except ConfigError as error:
        return str(error)


@pytest.fixture
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.slow
@pytest.mark.usefixtures("loopback")
@pytest.mark.parametrize(("shape", "names"), [((2, 2), ("dp", "tp")), ((1, 2), ("data", "Pipeline_Parallel"))])
def test_a_mesh_that_splits_the_model_asks_for_the_data_parallel_rank(tmp_path, shape, names):
    def work():
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        ranks = {"rank": mesh[names[0]].get_local_rank(), "world_size": mesh[names[0]].size()}
        refusals = [outcome(use()) for use in USES.values()]
        # A spawned worker gets a pickled mix, and has no process group to look at.
        sent = pickle.loads(pickle.dumps(Mix([range(8)], [2])))
        in_worker = DataLoader(sent, batch_size=None, num_workers=1)
        return [*refusals, outcome(in_worker)], [outcome(use(**ranks)) for use in USES.values()]

    results = in_a_job(tmp_path, shape[0] * shape[1], work)
    for refusals, _ in results:
        assert all(f"{names[1]!r} of 2 ranks" in refusal and "data-parallel rank" in refusal for refusal in refusals)
    assert results[0][1] == results[1][1]
    assert all(len(batches) == 4 // shape[0] for batches in results[0][1])


@pytest.mark.usefixtures("loopback")
def test_a_mesh_of_data_parallel_or_unnamed_dimensions_is_no_cause(tmp_path):
    def work():
        meshes = [init_device_mesh("cpu", (2, 1), mesh_dim_names=names) for names in (("dp_shard", "tp"), None)]
        return len(meshes), [number for batch in USES["loader"]() for number in batch]

    first, second = in_a_job(tmp_path, 2, work)
    assert sorted(first[1] + second[1]) == list(range(8))


@pytest.mark.slow
@pytest.mark.usefixtures("loopback")
def test_accelerate_may_not_split_the_data_a_second_time(tmp_path):
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader

    def work():
        PartialState(cpu=True)
        options = {"device": "cpu", "num_processes": 2, "process_index": dist.get_rank()}

        def prepared(dispatch, **ranks):
            loader = DataLoader(Stream(range(8), split=True, **ranks), batch_size=2)
            batches = prepare_data_loader(loader, dispatch_batches=dispatch, put_on_device=dispatch, **options)
            return outcome(number for batch in batches for number in batch.tolist())

        return prepared(True), prepared(False), prepared(False, world_size=1)

    first, second = in_a_job(tmp_path, 2, work)
    assert all("Accelerate has prepared" in refusal for refusal in first[:2] + second[:2])
    assert sorted(first[2] + second[2]) == list(range(8))
