"""What the Trainer iterates in place of its DataLoaders."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply

from streammix import Loader
from streammix.errors import SampleError
from streammix.integrations.transformers.collating import ModelBatch

_AFTER_THE_END = ModelBatch(inputs=None, size=0)


class TrainingLoader(Loader):
    """A loader whose every iteration is a whole epoch long, also the first after a resume.

    The Trainer works out from its own step where an epoch ends. After a change of ranks, that may be later than where
    the loader's epoch ends.
    """

    def __iter__(self) -> Iterator[Any]:
        epochs = (Loader.__iter__(self) for _ in repeat(None))
        batches = islice(chain.from_iterable(epochs), len(self))
        return (batch.inputs for batch in batches)


class EvaluationLoader:
    """One pass over a mix, which takes equally many steps on all ranks, though their data ends at different times.

    The Trainer's loop and sharded models need that. Say that rank 0 has batches of 4, 4 and 1 samples, and rank 1 has
    one of 4. Rank 1 then runs its batch twice more, and `gather` leaves those results out.

    Args:
        rank: the mix's. Processes that share one hold parts of one model, and only the first one's results count.
    """

    def __init__(self, loader: Loader, accelerator: Accelerator, rank: int) -> None:
        self._loader = loader
        self._accelerator = accelerator
        self._rank = rank
        self.batch_size = 0  # of this process's current batch, or 0 if its results do not count
        self.total_samples = 0  # so far, over all ranks

    def __iter__(self) -> Iterator[Any]:
        results_count = self._is_first_process_of_rank()
        inputs = None
        self.total_samples = 0
        with self._loader:
            # A batch of padding takes its turn too. Its loader waits for the others to reach that step.
            for batch in chain(self._loader, repeat(_AFTER_THE_END)):
                self.batch_size = batch.size if results_count else 0
                sizes, have_ended = zip(*gather_object([(self.batch_size, batch is _AFTER_THE_END)]), strict=True)
                if all(have_ended):
                    break
                if not any(sizes):
                    continue
                if batch.size:
                    inputs = batch.inputs

                # A rank that has no first batch has nothing to run again.
                is_first_step = not self.total_samples
                if is_first_step and not all(sizes):
                    inputs = self._own_or_borrowed(inputs, sizes)
                self.total_samples += sum(sizes)
                yield _copy_of(inputs)
        if not self.total_samples:
            raise SampleError("The mix gave no sample to evaluate. Check its filters.")

    def gather(self, results: Any) -> Any:
        """Join all ranks' tensors, whatever their lengths."""
        return recursively_apply(self._gather_tensor, results)

    def _is_first_process_of_rank(self) -> bool:
        rank_of_each_process = gather_object([self._rank])
        return bool(rank_of_each_process.index(self._rank) == self._accelerator.process_index)

    def _own_or_borrowed(self, inputs: Any, sizes: Sequence[int]) -> Any:
        """A collective call, in which the process with the largest batch lends it to those that have none."""
        lender = sizes.index(max(sizes))
        offered = inputs if self._accelerator.process_index == lender else None
        borrowed = gather_object([offered])[lender]
        if inputs is None:
            return borrowed
        return inputs

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator = self._accelerator
        if tensor.ndim == 0:
            tensor = tensor[None]
        own_length = len(tensor) if self.batch_size else 0
        lengths = accelerator.gather(torch.tensor([own_length], device=tensor.device)).tolist()
        padded = accelerator.gather(accelerator.pad_across_processes(tensor))
        by_process = padded.tensor_split(len(lengths))
        return torch.cat([results[:length] for results, length in zip(by_process, lengths, strict=True)])


def _copy_of(inputs: Any) -> Any:
    """The Trainer may pop the labels from a batch that is yet to be run again."""
    if isinstance(inputs, dict):
        return dict(inputs)
    return inputs
