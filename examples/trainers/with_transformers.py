"""Hugging Face's Trainer. Run it again to resume, on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/trainers/with_transformers.py build/transformers
"""

import sys
from pathlib import Path

from torch import nn
from transformers import TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from streammix import Mix, Shards
from streammix.integrations.transformers import MixTrainer

COUNTS = {"handwritten": 8, "printed": 4}  # in each rank's batch


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.dropout, self.linear = nn.Dropout(0.1), nn.Linear(64, 10)

    def forward(self, pixel_values, labels):
        logits = self.linear(self.dropout(pixel_values.flatten(1)))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def digits(name: str, **options) -> Shards:
    return Shards(f"shards/{name}", **options).decode("torchl").rename(pixel_values="png", labels="cls")


def accuracy(results) -> dict[str, float]:
    return {"accuracy": (results.predictions.argmax(1) == results.label_ids).mean()}


def main(folder: Path) -> None:
    arguments = TrainingArguments(
        str(folder),
        num_train_epochs=3,
        save_steps=15,
        logging_steps=15,
        eval_strategy="steps",
        learning_rate=0.05,
        dataloader_num_workers=2,
        use_cpu=True,
        report_to="none",
    )
    sources = {"handwritten": digits("handwritten"), "printed": digits("printed", index=False)}  # as if it were large
    set_seed(0)
    trainer = MixTrainer(
        Classifier(),
        arguments,
        train_dataset=Mix(sources, COUNTS, steps_per_epoch=20),
        eval_dataset=Mix([digits("held-out")], [32], until="once"),
        compute_metrics=accuracy,
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if folder.exists() else None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
