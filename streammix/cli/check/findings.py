"""What `check` can find, with each kind's fix. An error stops training, a warning may, and a note is harmless."""

from collections import Counter, defaultdict
from typing import NamedTuple

from streammix.catalog.sidecars import UNRELATED_REMEDY
from streammix.cli.output import Report
from streammix.storage.files import printable

_EXAMPLES_KEPT = 100
_SKIP = 'on_error="skip" leaves them out'


class _Kind(NamedTuple):
    level: str
    title: str
    fix: str


KINDS = {
    "unreadable": _Kind(
        "error",
        "shards that cannot be read to their end",
        "Do as each line says, and check again. Limits are set in a mix file.",
    ),
    "damage": _Kind("error", "damaged shards or members", f"Do as each line says. Until then, {_SKIP}."),
    "missing-field": _Kind("error", "samples without a required field", f"Add the field. Until then, {_SKIP}."),
    "undecodable": _Kind("error", "fields that cannot be decoded", f"Replace those samples. Until then, {_SKIP}."),
    "no-sidecar": _Kind(
        "error", "samples that a sidecar lacks", 'Add them to the sidecar, or give the join missing="drop" or "keep".'
    ),
    "wrong-sidecar": _Kind("error", "sidecars whose keys do not fit their shards", UNRELATED_REMEDY),
    "no-samples": _Kind(
        "error",
        "no sample in any shard",
        "A sample is a run of members named like KEY.jpg and KEY.cls, as `streammix shard` writes them, or a row.",
    ),
    "negative-token": _Kind("error", "token files with negative values", "Check dtype, or write those files again."),
    "no-separator": _Kind(
        "error",
        "a separator that no token file holds",
        "Give the end token of the tokenizer that wrote them. If they were written without one, leave separator out.",
    ),
    "repeated-token": _Kind(
        "warning",
        "token files in which one token fills 65,536 places in a row",
        "A failed copy or write leaves such runs. Copy or write those files again, unless it is padding.",
    ),
    "bad-index": _Kind(
        "error", "an index that does not fit the shards", "Delete the index's folder, and run `streammix index` again."
    ),
    "stale-index": _Kind("warning", "shards that changed since they were indexed", "Run `streammix index` again."),
    "dotted-name": _Kind(
        "warning",
        "names with a dot that probably belongs to the key",
        "A key ends at the first dot. If that is not meant, write the shards again with `streammix shard --dots key`.",
    ),
    "uneven-fields": _Kind(
        "warning",
        "fields that only some samples have",
        "The default collate refuses such a batch. If each folder is one sample, as with s1/text.txt and s1/label.cls, "
        "regroup the tars with `streammix shard --key folder`. Otherwise make the samples alike with "
        'to_tuple("jpg;png", ...) or map, or name the fields that you need in fields=, with on_error="skip".',
    ),
    "uneven-dicts": _Kind(
        "warning",
        "dicts whose keys differ between samples, or that are sometimes null",
        "The default collate stops at such a field. Pass collate_fn=streammix.Collate(), or make the dicts alike, or "
        "drop them, with map.",
    ),
    "kept-unjoined": _Kind(
        "warning",
        "samples that the join keeps without a sidecar's fields",
        'The default collate refuses such a batch. Fill the fields in with map, or give the join missing="drop".',
    ),
    "absent-files": _Kind(
        "warning",
        "columns of images or sound in which some rows hold no file",
        "decode_image and the like refuse such a row. Leave those rows out with select, or fetch their paths.",
    ),
    "nested-tar": _Kind(
        "warning",
        "members that hold a tar, or bytes like a tar header",
        "Such a shard cannot be entered in the middle without an index. Pass index=True, or set it in the mix file.",
    ),
    "pickle": _Kind(
        "warning",
        "shards with pickled fields, which stay bytes",
        'decode("pth") loads tensors and runs no code. Unpickling anything else runs whatever code it holds: if you '
        "trust the shards, pass allow_pickle=True to decode.",
    ),
    "large-sample": _Kind(
        "warning",
        "samples larger than half the default buffer",
        "They are read whole. Allow for a few of them in each worker's memory, beyond buffer.",
    ),
    "empty-shard": _Kind("warning", "shards without a sample", "They are passed over. See that this is meant."),
    "sequential": _Kind(
        "note",
        "shards that can only be read front to back",
        "None is needed. Files that are not compressed, as `streammix shard` writes, shuffle better and resume faster.",
    ),
    "numbered-fields": _Kind(
        "note",
        "numbered fields, of which some samples have more than others",
        "None is needed in the shards. Gather them into one field with map, or batch with collate_fn=list.",
    ),
    "unjoined": _Kind("note", "samples that a sidecar lacks", "None is needed: the join drops them."),
    "joined": _Kind("note", "tars joined end to end", "None is needed here, but other readers stop after the first."),
    "ignored-member": _Kind(
        "note",
        "members that belong to no sample: hidden files, or names without an extension",
        "None is needed, unless they are data. Then name them KEY.EXTENSION.",
    ),
}


class Findings:
    """Counts every finding, and keeps the words of the first few of each kind."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = defaultdict(list)

    def add(self, kind: str, text: str) -> None:
        self.counts[kind] += 1
        if self.counts[kind] <= _EXAMPLES_KEPT:
            self.examples[kind].append(printable(text))

    def merge(self, other: "Findings") -> None:
        self.counts += other.counts
        for kind, examples in other.examples.items():
            self.examples[kind] += examples[: _EXAMPLES_KEPT - len(self.examples[kind])]

    def report(self) -> list[Report]:
        return [
            {"kind": kind, **about._asdict(), "count": self.counts[kind], "examples": self.examples[kind]}
            for kind, about in KINDS.items()
            if self.counts[kind]
        ]
