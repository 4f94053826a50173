"""A model that notes what it is given, and what else the tests of MixTrainer share.

Run under torchrun, it evaluates mixes that leave the ranks uneven, and writes the metrics.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from transformers import TrainingArguments

from streammix import Mix, Stream
from streammix.integrations.transformers import MixTrainer


class Line(nn.Module):
    """It takes the Trainer's count of labels, so that the ranks exchange that at each step."""

    def __init__(self):
        super().__init__()
        self.slope, self.dropout, self.seen = nn.Parameter(torch.tensor(0.5)), nn.Dropout(0.3), []

    def forward(self, x, labels, **others):
        assert others.keys() <= {"num_items_in_batch"}, others
        self.seen.append(x.int().tolist())
        errors = (self.dropout(x) * self.slope - labels).abs()
        return {"loss": errors.sum() / others.get("num_items_in_batch", len(x)), "logits": x * self.slope}


def points(numbers):
    return [{"__key__": str(n), "x": float(n), "labels": 2.0 * n, "note": "no input"} for n in numbers]


def arguments(folder, **options):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "learning_rate": 0.01}
    return TrainingArguments(str(folder), **quiet | options)


def labels_seen(results):
    assert (results.predictions * 4 == results.label_ids).all()
    return {"seen": sorted(results.label_ids.astype(int).tolist())}


def uneven_mixes():
    """Each with the numbers that it holds."""
    filtered = Stream(points(range(40)), split=True).select(lambda one: one["x"] % 2 or one["x"] < 5)
    return {
        "padded": (
            Mix([points(range(23)), points(range(50, 53))], [4, 2], until="once", pad=True),
            [*range(23), 50, 51, 52],
        ),
        "filtered": (Mix([filtered], [3], until="once"), sorted([0, 2, 4, *range(1, 40, 2)])),
        "filtered_padded": (Mix([filtered], [3], until="once", pad=True), sorted([0, 2, 4, *range(1, 40, 2)])),
        "one": (Mix([points([7])], [3], until="once"), [7]),
    }


if __name__ == "__main__":
    mixes = {name: mix for name, (mix, _) in uneven_mixes().items()}
    trainer = MixTrainer(Line(), arguments(sys.argv[1]), eval_dataset=mixes, compute_metrics=labels_seen)
    Path(sys.argv[1], f"{trainer.args.process_index}.json").write_text(json.dumps(trainer.evaluate()))
