"""A data loader for torchtitan 0.4 that serves a mix file, and resumes on any number of data-parallel ranks.

    config.dataloader = MixDataLoader.Config(mix_file="mix.toml")

The file's sources must give rows of `max_context_length` tokens, with `targets` and `position_ids`:

    steps_per_epoch = 100_000
    batch_size = 1  # the rows of torchtitan's microbatch take its place
    global_batch_size = 1024  # the tokens of torchtitan's training step, divided by a row's

    [sources.web]
    urls = "s3://data/web/*.bin"
    tokens = { length = 4096, separator = 0, targets = "targets" }
    weight = 1
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch

from streammix import Loader, Mix


class MixDataLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        mix_file: str
        num_workers: int = 1

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
    ) -> None:
        if config.max_num_documents or config.num_mtp_layers:
            raise ValueError("This loader neither caps a batch's documents nor counts tokens for MTP layers.")
        rows, rest = divmod(num_tokens_per_microbatch, max_context_length)
        if rest:
            raise ValueError(f"A microbatch of {num_tokens_per_microbatch} tokens holds no whole number of rows.")
        self._shape = (rows, max_context_length)
        mix = Mix.from_file(config.mix_file, batch_size=rows, rank=dp_rank, world_size=dp_world_size)
        self._loader = Loader(mix, num_workers=config.num_workers, pin_memory=torch.accelerator.is_available())

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        while True:  # torchtitan calls iter() once, and counts the steps itself
            yield from map(self._microbatch, self._loader)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loader.load_state_dict(state_dict)

    def close(self) -> None:
        self._loader.close()

    def _microbatch(self, batch: dict[str, Any]) -> TokenizedTrainingMicrobatch:
        if batch["input_ids"].shape != self._shape:
            raise ValueError(f"The mix gives batches of {tuple(batch['input_ids'].shape)} tokens, not {self._shape}.")
        labels = batch["targets"].flatten()
        is_padding = batch["document_ids"].flatten() < 0
        return TokenizedTrainingMicrobatch(
            input=batch["input_ids"].flatten(),
            labels=labels,
            positions=batch["position_ids"].flatten(),
            padding_mask=is_padding,
            loss_token_counts=(labels != -100).sum(),
            routing_token_counts=(~is_padding).sum().reshape(1),
        )
