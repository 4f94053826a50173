"""The loader's part of a Trainer's checkpoint folder."""

import json
import math
from pathlib import Path

from transformers import TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from streammix import Loader
from streammix.errors import StateError

_LOADER_STATE_NAME = "loader.json"


def save_loader(loader: Loader, checkpoint: Path) -> None:
    (checkpoint / _LOADER_STATE_NAME).write_text(json.dumps(loader.state_dict()))


def resume_loader(loader: Loader, checkpoint: Path, args: TrainingArguments) -> None:
    if not (checkpoint / TRAINER_STATE_NAME).exists():
        raise StateError(
            f"{checkpoint} is no whole checkpoint: it has no {TRAINER_STATE_NAME}. Name an earlier one, or load "
            "the weights into the model and train without resume_from_checkpoint."
        )
    if (checkpoint / _LOADER_STATE_NAME).exists():
        _load_state(loader, checkpoint / _LOADER_STATE_NAME)
    elif args.ignore_data_skip:
        optimizer_steps = TrainerState.load_from_json(str(checkpoint / TRAINER_STATE_NAME)).global_step
        batches = _batches_taken(optimizer_steps, len(loader), args.gradient_accumulation_steps)
        loader.seek(batches // loader.accumulation_steps)
    else:
        raise StateError(
            f"{checkpoint} has no {_LOADER_STATE_NAME}, so the mix's position is not known. Resume from a checkpoint "
            "that MixTrainer wrote, or set ignore_data_skip=True to go to its step as loader.seek does."
        )


def _load_state(loader: Loader, path: Path) -> None:
    try:
        state = json.loads(path.read_bytes())
    except ValueError as error:
        raise StateError(f"{path} is damaged ({error}). Resume from an earlier checkpoint.") from None
    loader.load_state_dict(state)


def _batches_taken(optimizer_steps: int, epoch_length: int, accumulation: int) -> int:
    """An epoch's last step may be short: with 7 batches an epoch and 3 a step, 4 steps take 3 + 3 + 1 + 3 batches."""
    steps_per_epoch = math.ceil(epoch_length / accumulation)
    epochs, steps_in_epoch = divmod(optimizer_steps, steps_per_epoch)
    return epochs * epoch_length + steps_in_epoch * accumulation
