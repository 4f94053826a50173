"""Carry the Trainer's arguments over to a mix, and refuse those that contradict it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainingArguments

from streammix.errors import ConfigError
from streammix.runtime.batch_stream import BatchStream, job_of

_DEFAULT_BATCH_SIZE = 8  # of TrainingArguments, which cannot tell whether the user has set it

# Each argument, with the one value that a mix allows, and why.
_FIXED_FOR_TRAINING = {
    "auto_find_batch_size": (False, "the mix's counts set the batch's size"),
    "train_sampling_strategy": ("random", "the mix chooses the samples and their order"),
    "enable_jit_checkpoint": (False, "it may save between reading a batch and training on it; use save_steps"),
}
_FIXED_FOR_EVALUATION = {
    "batch_eval_metrics": (False, "a pass's last batch is not known beforehand; use preprocess_logits_for_metrics"),
    "eval_use_gather_object": (False, "the ranks' batches differ in size, so only tensors can be gathered"),
}


def batch_size_of(mix: BatchStream) -> int:
    return job_of(mix).lane_factory.plan.batch_size


def with_accumulation(mix: BatchStream, args: TrainingArguments | None) -> TrainingArguments | None:
    """The arguments, or a copy with the `gradient_accumulation_steps` that the mix's `global_batch_size` asks for."""
    if not job_of(mix).lane_factory.plan.global_batches:
        return args
    args = args or TrainingArguments()
    if args.gradient_accumulation_steps == 1 and not args.deepspeed:  # DeepSpeed has taken its value already
        args = copy.copy(args)
        args.gradient_accumulation_steps = _accumulation_steps(mix)
    return args


def _accumulation_steps(mix: BatchStream) -> int:
    job = job_of(mix)
    _, world_size = job.ranks.current()
    return job.lane_factory.plan.accumulation_steps(world_size)


def loader_options(args: TrainingArguments) -> dict[str, Any]:
    uses_accelerator = torch.accelerator.is_available() and not args.use_cpu
    options = {
        "num_workers": args.dataloader_num_workers,
        "pin_memory": args.dataloader_pin_memory and uses_accelerator,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "in_order": args.dataloader_in_order,
    }
    if args.dataloader_num_workers:
        options["multiprocessing_context"] = args.dataloader_multiprocessing_context
    return options


def check_training(mix: BatchStream, args: TrainingArguments, replicas: int) -> None:
    plan = job_of(mix).lane_factory.plan
    if plan.until == "once":
        raise ConfigError('until="once" is for evaluation. Leave it out of train_dataset, and set num_train_epochs.')
    if args.data_seed not in (None, plan.seed):
        raise ConfigError(
            f"data_seed is {args.data_seed}, but the mix has seed={plan.seed}. Pass it to the mix as seed=."
        )
    _check_batch_size(mix, args, "per_device_train_batch_size")
    _check_fixed_arguments(args, _FIXED_FOR_TRAINING)
    _check_ranks(mix, args, replicas)
    if plan.global_batches and args.gradient_accumulation_steps != _accumulation_steps(mix):
        raise ConfigError(
            f"gradient_accumulation_steps is {args.gradient_accumulation_steps}, but the mix's global_batch_size takes "
            f"{_accumulation_steps(mix)} on {replicas} replica(s). Set it to that, or without DeepSpeed leave it out."
        )


def check_evaluation(mix: BatchStream, args: TrainingArguments, replicas: int) -> None:
    plan = job_of(mix).lane_factory.plan
    if plan.until != "once" and not plan.steps_per_epoch:
        raise ConfigError(
            f'A mix with until="{plan.until}" repeats some samples and leaves others out. To evaluate, give it '
            'until="once", or steps_per_epoch= for so many batches.'
        )
    _check_batch_size(mix, args, "per_device_eval_batch_size")
    _check_fixed_arguments(args, _FIXED_FOR_EVALUATION)
    _check_ranks(mix, args, replicas)


def _check_batch_size(mix: BatchStream, args: TrainingArguments, name: str) -> None:
    given = getattr(args, name)
    batch_size = batch_size_of(mix)
    if given not in (_DEFAULT_BATCH_SIZE, batch_size):
        raise ConfigError(
            f"{name} is {given}, but the mix's batches hold {batch_size} samples. Leave it out, or change the mix's "
            "counts or batch_size."
        )


def _check_fixed_arguments(args: TrainingArguments, fixed: Mapping[str, tuple[object, str]]) -> None:
    for name, (allowed, why) in fixed.items():
        given = getattr(args, name)
        if given != allowed:
            raise ConfigError(f"A mix takes no {name}={given!r}: {why}. Leave it out.")


def _check_ranks(mix: BatchStream, args: TrainingArguments, replicas: int) -> None:
    """Each replica of the model must read its own share of the mix."""
    for name in ("split_batches", "dispatch_batches"):
        if getattr(args.accelerator_config, name):
            raise ConfigError(
                f"A mix takes no {name}=True: each rank reads its own. Leave it out of accelerator_config."
            )
    _, world_size = job_of(mix).ranks.current()
    if world_size != replicas:
        raise ConfigError(
            f"The mix is split among {world_size} rank(s), but the Trainer has {replicas} replica(s) of the model. "
            "Leave the mix's rank= and world_size= out, or under tensor or context parallelism give it the "
            "data-parallel ones."
        )
