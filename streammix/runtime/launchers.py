"""Signs that the ranks which we found are not the ones that the data must be split among."""

import gc
import os
import re

from torch.distributed.device_mesh import DeviceMesh

from streammix.internals.callers import ACCELERATE_LOADERS, is_called_from
from streammix.internals.pytorch import mesh_groups

# What launchers set. Sweeps of independent runs set them too, so they are never adopted. SLURM_NTASKS is not among
# them: it counts the allocation's tasks, also in a batch script that starts only one process.
_LAUNCHERS_SIZES = (
    *("SLURM_STEP_NUM_TASKS", "HOROVOD_SIZE", "FLUX_JOB_SIZE", "JSM_NAMESPACE_SIZE", "OMPI_COMM_WORLD_SIZE"),
    *("PMI_SIZE", "MV2_COMM_WORLD_SIZE", "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE", "MP_PROCS"),
)
_LAUNCHERS_RANKS = (
    *("SLURM_PROCID", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK"),
    *("PALS_RANKID", "ALPS_APP_PE", "LOCAL_RANK"),
)
_SPLITS_THE_MODEL = re.compile(
    r"tp|cp|sp|pp|(tensor|context|sequence|pipeline)[-_ ]?(model)?[-_ ]?(parallel|parallelism)?", re.IGNORECASE
)


def launcher_problem() -> str | None:
    """What says that there are other ranks, for a process that takes itself for the only one."""
    for names, when_alone in ((_LAUNCHERS_SIZES, 1), (_LAUNCHERS_RANKS, 0)):
        for name in names:
            value = os.environ.get(name, "")
            if value.isdecimal() and int(value) > when_alone:
                return (
                    f"{name}={value} says that there are several ranks, but neither a process group nor RANK and "
                    "WORLD_SIZE do, so all of them would get the same batches. Pass rank= and world_size=, or "
                    "world_size=1 if the runs are independent."
                )
    return None


def mesh_problem() -> str | None:
    """What says that ranks need the same batches, for a process that has its rank from the default process group."""
    for name, size in _mesh_dimensions():
        if size > 1 and _SPLITS_THE_MODEL.fullmatch(name):
            return (
                f"The device mesh has a dimension {name!r} of {size} ranks. They hold parts of one model and need the "
                "same batches, but would each get their own. Pass the data-parallel rank and size, such as "
                'rank=mesh["dp"].get_local_rank() and world_size=mesh["dp"].size(), or world_size=1 for one replica.'
            )
    return None


def accelerate_problem() -> str | None:
    """Whether Accelerate would split the data again, for data that is split among several ranks."""
    if not is_called_from(ACCELERATE_LOADERS):
        return None
    return (
        "This data is split among the ranks already. A DataLoader that Accelerate has prepared would use only rank "
        "0's share, or split each share again. Use streammix.Loader or MixTrainer, or keep the DataLoader out of "
        "prepare(), or pass world_size=1 to leave the splitting to Accelerate."
    )


def _mesh_dimensions() -> list[tuple[str, int]]:
    """torch keeps no list of meshes. Their groups outlive them, but a dimension of all ranks makes no group."""
    dimensions = mesh_groups()
    for mesh in gc.get_referrers(DeviceMesh):
        if type(mesh) is DeviceMesh and mesh.mesh_dim_names:
            dimensions += zip(mesh.mesh_dim_names, mesh.shape, strict=True)
    return dimensions
