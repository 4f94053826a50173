"""The Trainer's hooks, each led to the mix."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import gather_object
from transformers import Trainer, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import EvalLoopOutput, get_last_checkpoint

from streammix import Loader
from streammix.errors import ConfigError, StateError
from streammix.integrations.transformers import arguments
from streammix.integrations.transformers.collating import TrainersCollator, for_model
from streammix.integrations.transformers.feeding import EvaluationPass, TrainingLoader
from streammix.integrations.transformers.packed_rows import PackedRows
from streammix.internals.trainers import model_inputs
from streammix.runtime.batch_stream import BatchStream, job_of

_STATE_NAME = "loader.json"
_JOINED: dict[str, Any] = {"samples": sum, "passes": max, "rejected": sum, "skipped": sum}


class MixTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` whose `train_dataset` and `eval_dataset` may be a `Mix` or a `RemoteMix`.

    The mix sets the batch's size. Each checkpoint holds the position, so `train(resume_from_checkpoint=...)` goes on
    with the next batch, on any number of ranks. Other datasets are treated as the `Trainer` treats them.
    """

    args: TrainingArguments

    def __init__(
        self, model: Any = None, args: Any = None, data_collator: Any = None, *others: Any, **options: Any
    ) -> None:
        if not hasattr(Trainer, "get_resumed_dataloader"):
            raise ConfigError(f"MixTrainer needs transformers 5.27, not {transformers.__version__}. Upgrade it.")
        self._has_data_collator = data_collator is not None
        self._loader: TrainingLoader | None = None  # while it trains
        self._pass: EvaluationPass | None = None  # while it evaluates
        super().__init__(model, args, data_collator, *others, **options)
        # Now, and not at the first evaluation, which may be hours away.
        if isinstance(self.train_dataset, BatchStream):
            self.get_train_dataloader()
        for mix in self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]:
            if isinstance(mix, BatchStream):
                self.get_test_dataloader(mix)

    def get_train_dataloader(self) -> Any:
        if not isinstance(mix := self.train_dataset, BatchStream):
            return super().get_train_dataloader()
        if self._loader is not None:
            return self._loader
        arguments.check_training(mix, self.args, self._replicas())
        return TrainingLoader(self._for_model(mix), gather_state=True, **arguments.loader_options(self.args))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """A loader stands at its next batch already."""
        return dataloader if isinstance(dataloader, Loader) else super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        mix: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        mix = self.eval_dataset[mix] if isinstance(mix, str) and self.eval_dataset is not None else mix
        return (
            self.get_test_dataloader(mix) if isinstance(mix, BatchStream) else super().get_eval_dataloader(eval_dataset)
        )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, BatchStream):
            return super().get_test_dataloader(test_dataset)
        arguments.check_evaluation(test_dataset, self.args, self._replicas())
        loader = Loader(self._for_model(test_dataset), **arguments.loader_options(self.args))
        return EvaluationPass(loader, self.accelerator, job_of(test_dataset).ranks.current()[0])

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
        if resume_from_checkpoint is True and Path(self.args.output_dir or ".").is_dir():
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True  # True: the Trainer's own error
        with self.get_train_dataloader() as loader:
            if resume_from_checkpoint and resume_from_checkpoint is not True:
                self._resume(loader, Path(resume_from_checkpoint))
            self._loader = loader
            try:
                return super().train(resume_from_checkpoint, *others, **options)
            finally:
                self._loader = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank comes here first for each checkpoint, before older ones are deleted."""
        super().save_model(output_dir, _internal_call)
        if self._loader is not None and _internal_call and output_dir:
            state = self._loader.state_dict()
            if self.args.should_save:
                Path(output_dir, _STATE_NAME).write_text(json.dumps(state))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._loader is not None and "loss" in logs:
            logs |= self._figures(self._loader)
        super().log(logs, start_time)

    def evaluation_loop(self, dataloader: Any, *others: Any, **options: Any) -> EvalLoopOutput:
        if not isinstance(dataloader, EvaluationPass):
            return super().evaluation_loop(dataloader, *others, **options)
        # The Trainer repeats a batch's loss by the batch size, and would average it with other ranks' spare batches.
        args, self.args, self._pass, self.gather_function = (
            self.args,
            copy.copy(self.args),
            dataloader,
            dataloader.gather,
        )
        self.args.per_device_eval_batch_size, self.args.average_tokens_across_devices = 1, False
        try:
            return super().evaluation_loop(dataloader, *others, **options)._replace(num_samples=dataloader.samples)
        finally:
            self.args, self._pass, self.gather_function = args, None, self.accelerator.gather_for_metrics

    def prediction_step(self, *given: Any, **options: Any) -> Any:
        """The loss counts once for each sample, since a pass has short batches."""
        loss, logits, labels = super().prediction_step(*given, **options)
        return loss if loss is None or self._pass is None else loss.repeat(max(1, self._pass.size)), logits, labels

    def _replicas(self) -> int:
        return self.args.world_size // (self.get_tp_size() * self.get_cp_size() * self.get_sp_size())

    def _for_model(self, mix: BatchStream) -> BatchStream:
        if self._has_data_collator and not job_of(mix).collator.is_default:
            raise ConfigError(
                "The mix has a collate_fn or by_source=True, and the Trainer a data_collator. Leave one of them out."
            )
        inputs = model_inputs(self)
        kept = inputs if self.args.remove_unused_columns else None
        return for_model(mix, TrainersCollator(self.data_collator, kept), PackedRows.for_model(self.model, inputs))

    def _resume(self, loader: Loader, checkpoint: Path) -> None:
        if not (checkpoint / TRAINER_STATE_NAME).exists():
            raise StateError(
                f"{checkpoint} is no whole checkpoint: it has no {TRAINER_STATE_NAME}. Name an earlier one, or load "
                "the weights into the model and train without resume_from_checkpoint."
            )
        if (path := checkpoint / _STATE_NAME).exists():
            try:
                state = json.loads(path.read_bytes())
            except ValueError as error:
                raise StateError(f"{path} is damaged ({error}). Resume from an earlier checkpoint.") from None
            loader.load_state_dict(state)
        elif self.args.ignore_data_skip:
            steps = TrainerState.load_from_json(str(checkpoint / TRAINER_STATE_NAME)).global_step
            epochs, rest = divmod(steps, -(-len(loader) // self.args.gradient_accumulation_steps))
            loader.seek(epochs * len(loader) + rest * self.args.gradient_accumulation_steps)
        else:
            raise StateError(
                f"{checkpoint} has no {_STATE_NAME}, so the mix's position is not known. Resume from a checkpoint that "
                "MixTrainer wrote, or set ignore_data_skip=True to go to its step as loader.seek does."
            )

    def _figures(self, loader: Loader) -> dict[str, float]:
        """Over all ranks. Processes that share the mix's rank count once."""
        job = job_of(self.train_dataset)
        ranks = dict(gather_object([(job.ranks.current()[0], loader.stats())])).values()
        figures = {
            f"data/{name}/{figure}": join(stats[f"{name}/{figure}"] for stats in ranks)
            for name in job.lane_factory.plan.sources
            for figure, join in _JOINED.items()
        }
        return figures | {"data/wait_seconds": max(stats["wait_seconds"] for stats in ranks)}
