"""Which library a call comes from, where that library gives no other sign of itself."""

import inspect

ACCELERATE_LOADERS = "accelerate.data_loader"
STATEFUL_DATALOADER = "torchdata.stateful_dataloader"


def is_called_from(package: str) -> bool:
    """Whether code of this package or module is on the stack. A forked process inherits its parent's stack."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if f"{module}.".startswith(f"{package}."):
            return True
        frame = frame.f_back
    return False
