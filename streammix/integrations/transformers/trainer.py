"""Hugging Face's Trainer, with the methods overridden that load data, save, resume, log and evaluate."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import gather_object
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, get_last_checkpoint

from streammix import Loader
from streammix.errors import ConfigError
from streammix.integrations.transformers import arguments
from streammix.integrations.transformers.checkpoints import resume_loader, save_loader
from streammix.integrations.transformers.collating import TrainerCollate, for_model
from streammix.integrations.transformers.loaders import EvaluationLoader, TrainingLoader
from streammix.integrations.transformers.packed_rows import PackedRows
from streammix.integrations.transformers.targets import Targets
from streammix.internals.trainers import model_inputs
from streammix.runtime.batch_stream import BatchStream, job_of

# The figures of `Loader.stats` that are logged for each source, and how the ranks' values are combined.
_LOGGED_STATS: dict[str, Any] = {"samples": sum, "passes": max, "rejected": sum, "skipped": sum}


class MixTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` whose `train_dataset` and `eval_dataset` may be a `Mix` or a `RemoteMix`.

    The mix sets the batch's size, and with `global_batch_size` the accumulation too. Each checkpoint holds the
    position, so `train(resume_from_checkpoint=...)` goes on with the next batch, on any number of ranks. Other datasets
    are treated as the `Trainer` treats them.
    """

    args: TrainingArguments

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *others: Any,
        **options: Any,
    ) -> None:
        if not hasattr(Trainer, "get_resumed_dataloader"):
            raise ConfigError(f"MixTrainer needs transformers 5.27, not {transformers.__version__}. Upgrade it.")
        self._has_data_collator = data_collator is not None
        self._training_loader: TrainingLoader | None = None  # while it trains
        self._evaluation_loader: EvaluationLoader | None = None  # while it evaluates
        if isinstance(train_dataset, BatchStream):
            args = arguments.with_accumulation(train_dataset, args)
        super().__init__(model, args, data_collator, train_dataset, *others, **options)
        self._check_mixes()

    def get_train_dataloader(self) -> Any:
        mix = self.train_dataset
        if not isinstance(mix, BatchStream):
            return super().get_train_dataloader()
        if self._training_loader is not None:
            return self._training_loader
        arguments.check_training(mix, self.args, self._replicas())
        return TrainingLoader(self._for_model(mix), **arguments.loader_options(self.args))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Loader):
            return dataloader  # it stands at its next batch already, so there is nothing to skip
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = eval_dataset
        if eval_dataset is None:
            dataset = self.eval_dataset
        elif isinstance(eval_dataset, str) and self.eval_dataset is not None:
            dataset = self.eval_dataset[eval_dataset]
        if isinstance(dataset, BatchStream):
            return self.get_test_dataloader(dataset)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, BatchStream):
            return super().get_test_dataloader(test_dataset)
        arguments.check_evaluation(test_dataset, self.args, self._replicas())
        loader = Loader(self._for_model(test_dataset), **arguments.loader_options(self.args))
        rank, _ = job_of(test_dataset).ranks.current()
        return EvaluationLoader(loader, self.accelerator, rank)

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        if not isinstance(self.train_dataset, BatchStream):
            return super().get_total_train_batch_size(args)
        return arguments.batch_size_of(self.train_dataset) * args.gradient_accumulation_steps * self._replicas()

    def num_examples(self, dataloader: Any) -> int:
        if not isinstance(dataloader, Loader):
            return super().num_examples(dataloader)
        return len(dataloader) * self.get_total_train_batch_size(self.args) // self.args.gradient_accumulation_steps

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        if not isinstance(self.train_dataset, BatchStream):
            return super().train(resume_from_checkpoint, *others, **options)
        # True asks for the last checkpoint. Where there is none it stays True, and the Trainer raises its own error.
        checkpoint = resume_from_checkpoint
        if checkpoint is True and Path(self.args.output_dir or ".").is_dir():
            checkpoint = get_last_checkpoint(self.args.output_dir) or True

        with self.get_train_dataloader() as loader:
            if checkpoint and checkpoint is not True:
                resume_loader(loader, Path(checkpoint), self.args)
            self._training_loader = loader
            try:
                return super().train(checkpoint, *others, **options)
            finally:
                self._training_loader = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank comes here first for each checkpoint, before older ones are deleted."""
        super().save_model(output_dir, _internal_call)
        if self._training_loader is None or not _internal_call or not output_dir:
            return
        if self.args.should_save:
            save_loader(self._training_loader, Path(output_dir))
        # The others would take all the batches of their next step, which may be more than a save can look back over.
        self.accelerator.wait_for_everyone()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._training_loader is not None and "loss" in logs:
            logs |= self._stats_of_all_ranks(self._training_loader)
        super().log(logs, start_time)

    def evaluation_loop(self, dataloader: Any, *others: Any, **options: Any) -> EvalLoopOutput:
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(dataloader, *others, **options)
        users_args = self.args
        self.args = copy.copy(users_args)
        # The Trainer repeats a batch's loss by this size. `prediction_step` does so by the real one.
        self.args.per_device_eval_batch_size = 1
        # That average would take in the batches that other ranks run again only to stay in step.
        self.args.average_tokens_across_devices = False
        self._evaluation_loader = dataloader
        self.gather_function = dataloader.gather
        try:
            output = super().evaluation_loop(dataloader, *others, **options)
            return output._replace(num_samples=dataloader.total_samples)
        finally:
            self.args = users_args
            self._evaluation_loader = None
            self.gather_function = self.accelerator.gather_for_metrics

    def prediction_step(self, *given: Any, **options: Any) -> Any:
        """The loss counts once for each sample, since a pass has short batches."""
        loss, logits, labels = super().prediction_step(*given, **options)
        if loss is not None and self._evaluation_loader is not None:
            loss = loss.repeat(max(1, self._evaluation_loader.batch_size))
        return loss, logits, labels

    def _check_mixes(self) -> None:
        """Making a loader checks its mix. Do so now, since the first evaluation may be hours away."""
        if isinstance(self.train_dataset, BatchStream):
            self.get_train_dataloader()
        eval_datasets = [self.eval_dataset]
        if isinstance(self.eval_dataset, Mapping):
            eval_datasets = list(self.eval_dataset.values())
        for dataset in eval_datasets:
            if isinstance(dataset, BatchStream):
                self.get_test_dataloader(dataset)

    def _replicas(self) -> int:
        processes_per_replica = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()
        return self.args.world_size // processes_per_replica

    def _for_model(self, mix: BatchStream) -> BatchStream:
        if self._has_data_collator and not job_of(mix).collator.is_default:
            raise ConfigError(
                "The mix has a collate_fn or by_source=True, and the Trainer a data_collator. Leave one of them out."
            )
        input_names = model_inputs(self)
        targets = Targets.for_model(self.model, input_names, job_of(mix).lane_factory.plan.targets)
        kept_fields = input_names if self.args.remove_unused_columns else None
        if kept_fields is not None and targets.fields:
            kept_fields |= {"shift_labels"}
        collate = TrainerCollate(self.data_collator, kept_fields)
        return for_model(mix, collate, PackedRows.for_model(self.model, input_names), targets)

    def _stats_of_all_ranks(self, loader: Loader) -> dict[str, float]:
        """A collective call. Processes that share the mix's rank count once."""
        job = job_of(self.train_dataset)
        rank, _ = job.ranks.current()
        stats_by_rank = dict(gather_object([(rank, loader.stats())]))

        logs = {}
        for source in job.lane_factory.plan.sources:
            for figure, combine in _LOGGED_STATS.items():
                key = f"{source}/{figure}"
                logs[f"data/{key}"] = combine(stats[key] for stats in stats_by_rank.values())
        logs["data/wait_seconds"] = max(stats["wait_seconds"] for stats in stats_by_rank.values())
        return logs
