"""One worker's pass over a source that is iterated outside a mix."""

from collections.abc import Callable, Generator, Iterator, Mapping
from itertools import islice
from typing import Any

from streammix.errors import ConfigError
from streammix.runtime.epochs import EpochCounter

_MOST_FALSE_STARTS = 2  # a user may look at a few samples once or twice; more are epochs that are cut short


class Pass(Iterator[Any]):
    """An iterator that torchdata's StatefulDataLoader can save. A resume reads the pass again up to the saved place.

    Args:
        samples_of: gives this worker's samples of an epoch.
        has_other_ranks: then only a whole pass moves the epoch on. Otherwise a rank that had looked at a few samples
            would be in another epoch than the rest.
    """

    def __init__(
        self, samples_of: Callable[[int], Generator[Any, None, None]], epochs: EpochCounter, has_other_ranks: bool
    ) -> None:
        self._samples_of = samples_of
        self._epochs = epochs
        self._epoch_pass = epochs.begin(needs_whole_pass=has_other_ranks)
        self._samples: Generator[Any, None, None] | None = None
        self._served = 0
        self._has_ended = False

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        if self._samples is None:
            self._samples = self._open()
        try:
            sample = next(self._samples)
        except StopIteration:
            self._has_ended = True
            self._epochs.finish(self._epoch_pass, has_served=self._served > 0)
            raise
        except BaseException:
            self.close()
            raise
        self._served += 1
        return sample

    def close(self) -> None:
        self._has_ended = True
        if self._samples is not None:
            self._samples.close()

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch_pass.epoch, "served": self._served, "ended": self._has_ended}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        epoch = state["epoch"]
        self._served = state["served"]
        self._has_ended = state["ended"]
        self._epoch_pass = self._epoch_pass._replace(epoch=epoch, false_starts=0)
        self._samples = None
        self._epochs.go_on_with(epoch + 1)  # all ranks load a state, so all go on to the same epoch

    def _open(self) -> Generator[Any, None, None]:
        epoch, _, false_starts = self._epoch_pass
        if false_starts > _MOST_FALSE_STARTS:
            raise ConfigError(
                f"Epoch {epoch} of this source was left unfinished {false_starts} times. On "
                "several ranks a source goes on only after a whole pass, so the same samples would come again. Call "
                "source.set_epoch(epoch) before each epoch, or use a Mix and streammix.Loader."
            )
        samples = self._samples_of(epoch)
        for _ in islice(samples, self._served):
            pass
        return samples
