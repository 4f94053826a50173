"""The options of `streammix shard` that say how INPUT becomes samples, and which kinds of INPUT they apply to."""

import re
from dataclasses import dataclass

from streammix.cli.shard.kinds import Dots, Input, KeyEnd
from streammix.errors import ConfigError

# --no-shuffle applies to all, since rows and tars keep their order.
_APPLICABLE = {
    Input.FILES: ("--label", "--classes", "--seed", "--shuffle", "--dots", "--key folder"),
    Input.JSONL: ("--field", "--key", "--key folder"),
    Input.PARQUET: ("--field", "--key", "--key folder"),
    Input.TARS: ("--dots", "--key folder"),
}


@dataclass(frozen=True)
class ImportOptions:
    """As they were typed. None stands for one that was left out."""

    kind: Input | None
    label: bool
    classes: str | None
    seed: int | None
    shuffle: bool | None
    fields: list[str]
    key: str | None
    dots: Dots | None

    def __post_init__(self) -> None:
        if self.seed is not None and self.shuffle is False:
            raise ConfigError("--seed has no effect under --no-shuffle. Leave one of them out.")
        if self.key == "folder" and self.dots:
            raise ConfigError("--dots has no effect under --key folder. Leave one of them out.")

    def check_they_apply_to(self, kind: Input) -> None:
        was_given = {
            "--label": self.label,
            "--classes": self.classes is not None,
            "--seed": self.seed is not None,
            "--shuffle": self.shuffle is True,
            "--field": bool(self.fields),
            "--key folder": self.key == "folder",
            "--key": self.key not in (None, "folder"),
            "--dots": self.dots is not None,
        }
        for option, given in was_given.items():
            if given and option not in _APPLICABLE[kind]:
                raise ConfigError(f"{option} does not apply to {kind}, which INPUT is. Leave it out.")

    def key_end(self, kind: Input) -> KeyEnd:
        if self.key == "folder":
            return KeyEnd.FOLDER
        if self.dots is Dots.FIELD or (self.dots is None and kind is Input.TARS):
            return KeyEnd.FIRST_DOT
        return KeyEnd.EXTENSION

    @property
    def class_names(self) -> list[str] | None:
        if self.classes is None:
            return None
        return [name.strip() for name in re.split(r"[,\n]", self.classes.strip())]
