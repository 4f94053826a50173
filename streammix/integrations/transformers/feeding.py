"""What the Trainer iterates in place of its DataLoaders."""

from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply

from streammix import Loader
from streammix.errors import SampleError
from streammix.integrations.transformers.collating import Inputs


class TrainingLoader(Loader):
    """Its epochs never end early. The Trainer derives their ends from its step, which a change of ranks may shift."""

    def __iter__(self) -> Iterator[Any]:
        epochs = (Loader.__iter__(self) for _ in repeat(None))
        return (inputs.fields for inputs in islice(chain.from_iterable(epochs), len(self)))


class EvaluationPass:
    """Keeps the ranks in step, as the Trainer's loop and sharded models need, though their data ends at other times.

    A rank that has nothing left runs a batch again, whose results `gather` leaves out.

    Args:
        rank: the mix's. Processes that share one hold parts of one model, and only the first one's results count.
    """

    def __init__(self, loader: Loader, accelerator: Accelerator, rank: int) -> None:
        self._loader, self._accelerator, self._rank = loader, accelerator, rank
        self.size = self.samples = 0  # of this process's batch, as far as it counts; of all batches so far

    def __iter__(self) -> Iterator[Any]:
        counts = gather_object([self._rank]).index(self._rank) == self._accelerator.process_index
        fields, self.samples = None, 0
        with self._loader:
            for inputs in chain((one for one in self._loader if one.samples), repeat(Inputs(None, 0))):
                self.size = inputs.samples * counts
                if not any(sizes := gather_object([self.size])):
                    break
                fields = inputs.fields if inputs.samples else fields
                if not self.samples and not all(sizes):  # some rank may never have a batch of its own
                    spares = gather_object(
                        [fields if sizes.index(max(sizes)) == self._accelerator.process_index else None]
                    )
                    fields = spares[sizes.index(max(sizes))] if fields is None else fields
                self.samples += sum(sizes)
                yield dict(fields) if isinstance(fields, dict) else fields  # the Trainer may pop the labels
        if not self.samples:
            raise SampleError("The mix gave no sample to evaluate. Check its filters.")

    def gather(self, results: Any) -> Any:
        """All ranks' tensors joined, whatever their lengths."""
        return recursively_apply(self._joined, results)

    def _joined(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor, accelerator = tensor if tensor.ndim else tensor[None], self._accelerator
        lengths = accelerator.gather(torch.tensor([len(tensor) * bool(self.size)], device=tensor.device)).tolist()
        parts = accelerator.gather(accelerator.pad_across_processes(tensor)).tensor_split(len(lengths))
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])
