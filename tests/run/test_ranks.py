"""Launchers that start several ranks without saying so in the way that we read."""

import pytest
from torch.utils.data import DataLoader

from streammix import FixedCountSampler, Loader, Mix, Stream

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

USES = {
    "loader": lambda **ranks: Loader(Mix([range(8)], [2], collate_fn=list, **ranks)),
    "plain DataLoader": lambda **ranks: DataLoader(Mix([range(8)], [2], collate_fn=list, **ranks), batch_size=None),
    "sampler": lambda **ranks: FixedCountSampler([8], [2], **ranks),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "HOROVOD_SIZE", "PMIX_RANK"])
def test_they_are_pointed_out_and_not_adopted_and_each_remedy_ends_the_warning(monkeypatch, use, name):
    alone = list(USES[use]())
    monkeypatch.setenv(name, "2")
    with pytest.warns(UserWarning, match=f"{name}=2 says .* Pass rank= and world_size=, or world_size=1"):
        assert list(USES[use]()) == alone
    assert list(USES[use](world_size=1)) == alone
    assert len(list(USES[use](rank=1, world_size=2))) == 2
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(list(USES[use]())) == 2


def test_a_source_alone_warns_too_but_one_task_is_no_cause(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert list(Stream(range(3), split=True)) == [0, 1, 2]
    monkeypatch.setenv("SLURM_NTASKS", "4")
    with pytest.warns(UserWarning, match="SLURM_NTASKS=4"):
        assert list(Stream(range(3), split=True)) == [0, 1, 2]
