"""Explain the errors that torch and multiprocessing give when /dev/shm is full."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from streammix.errors import ConfigError

_ENLARGE_SHM = "Enlarge it (docker run --shm-size=8g; in Kubernetes, an emptyDir with medium: Memory)"


class explaining_full_shm:
    """A class, since it is entered for every batch and a generator's context costs several times as much."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RuntimeError) and "/torch_" in str(error) and "No space left" in str(error):
            raise ConfigError(
                f"/dev/shm has no room for the tensors that torch passes from a worker. {_ENLARGE_SHM}, or use "
                "streammix.Loader, which passes none there unless a collate_fn calls torch's default_collate: "
                "streammix.Collate() does that work."
            ) from error


@contextmanager
def explaining_no_space_for_locks() -> Iterator[None]:
    """For the start of a DataLoader's workers. Each lock of their queues takes a page of /dev/shm."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC or error.filename is not None:
            raise
        raise ConfigError(
            f"/dev/shm is full, and workers need some kB there for their locks. {_ENLARGE_SHM}, delete what ended "
            "programs have left in it, or use num_workers=0."
        ) from error
