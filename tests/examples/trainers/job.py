"""One rank of the job in test_torchrun.py: job.py FOLDER."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import DataLoader

from streammix import Loader, Mix, Shards
from tests.support.runs import take

COUNTS = {"single": 3, "uneven": 2, "uncounted": 4}
STEPS, SAVED_AT = 40, 7


def make_mix(folder, **options):
    sources = {name: Shards(folder / name, index=False if name == "uncounted" else None) for name in COUNTS}
    return Mix(sources, COUNTS, steps_per_epoch=STEPS, collate_fn=_names, **options)


def _names(samples):
    return [{"__source__": sample["__source__"], "__key__": sample["__key__"]} for sample in samples]


def main(folder):
    # With the variables gone, only the process group can tell the mix its rank.
    rank, world_size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    mix = make_mix(folder)
    options = {"num_workers": 2, "multiprocessing_context": "spawn"}
    loader = Loader(mix, gather_state=True, **options)
    dist.init_process_group("gloo", rank=rank, world_size=world_size)

    batches = []
    with loader:
        for batch in loader:
            batches.append(batch)
            if len(batches) == SAVED_AT:
                state = loader.state_dict()
    result = {"batches": batches, "state": state, "plain": take(DataLoader(mix, batch_size=None, **options), STEPS)}
    (folder / f"{rank}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
