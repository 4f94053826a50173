"""Turn a folder of files into samples, with a label from each sub-folder if one is asked for."""

import re
from pathlib import Path

from streammix.cli.output import status
from streammix.cli.payloads import is_image
from streammix.cli.shard.grouping import SampleGroups
from streammix.cli.shard.imported import Advance, Imported, Samples
from streammix.cli.shard.inputs import walk
from streammix.cli.shard.kinds import Input, KeyEnd
from streammix.cli.shard.options import ImportOptions
from streammix.errors import ConfigError, SampleError
from streammix.order.permutations import shuffled
from streammix.settings import Limits
from streammix.storage.files import is_local, redact

_TABLE = re.compile(r"(csv|tsv|arrow|feather|orc|avro|tfrecords?|zip)(\.gz)?")


def from_files(inputs: list[str], out: str, options: ImportOptions) -> Imported:
    """Files whose paths differ only in their extensions make one sample, or else the files of one folder do."""
    root = Path(inputs[0]).expanduser()
    if len(inputs) > 1 or not is_local(inputs[0]) or not root.is_dir():
        given = redact(" ".join(inputs))
        raise ConfigError(
            f"Files are taken from one local folder, but got {given:.200}. Put them in one, or link them."
        )
    groups, size = _group_files(root, out, options.key_end(Input.FILES))
    keys = sorted(groups.samples)
    classes = {}
    if options.label or options.classes is not None:
        classes = _classes(groups, options.class_names)
    warnings = _check_doubled_images(groups, keys, has_labels=bool(classes))
    if options.kind is None:  # --from files says that a table or an archive is a file like any other
        _refuse_tables(groups, keys)

    def read(advance: Advance) -> Samples:
        order = range(len(keys)) if options.shuffle is False else shuffled(len(keys), options.seed or 0)
        for position in order:
            key = keys[position]
            fields = {field: (root / member.name).read_bytes() for field, member in groups.samples[key].items()}
            advance(sum(map(len, fields.values())))
            if classes:
                fields["cls"] = b"%d" % classes[_sub_folder_of(key)]
            yield key, fields

    return Imported(read, size, classes, groups.skipped, warnings)


def _group_files(root: Path, out: str, key_end: KeyEnd) -> tuple[SampleGroups[None], int]:
    """The samples under `root`, and their bytes. A member's name tells where it lies."""
    with status(f"Listing {root}"):
        paths = list(walk(root, {Path(out).resolve()}))
    groups: SampleGroups[None] = SampleGroups(key_end, str(root))
    limit = Limits().member_bytes
    total = 0
    for path in paths:
        if not groups.add(path.relative_to(root).as_posix(), None):
            continue
        if not path.is_file():
            raise SampleError(f"{path} is a broken link, or not a regular file. Mend or remove it.")
        size = path.stat().st_size
        if size > limit:
            raise SampleError(f"{path} has {size:,} bytes, over the limit of {limit:,} for a member. Split it.")
        total += size
    return groups, total


def _check_doubled_images(groups: SampleGroups[None], keys: list[str], has_labels: bool) -> list[str]:
    """1.jpg beside 1.png is probably an accident, unless every sample is like that. It gives the warnings."""
    doubled = [key for key in keys if sum(is_image(field) and "." not in field for field in groups.samples[key]) > 1]
    if len(doubled) in (0, len(keys)):
        return []
    problem = f"{len(doubled):,} sample(s), such as {doubled[0]}, join two images of one name"
    if has_labels:  # a sample of a class is one picture, so training would take one of the two
        raise SampleError(f"{problem}, so one of them would get no label of its own. Rename one.")
    return [f"{problem}. If these are different pictures, rename one."]


def _refuse_tables(groups: SampleGroups[None], keys: list[str]) -> None:
    tables = [key for key in keys if all(map(_TABLE.fullmatch, groups.samples[key]))]
    if tables:
        raise ConfigError(
            f"{len(tables):,} table(s) or archive(s), such as {tables[0]}, would become one sample each. If that is "
            "meant, add --from files. For a sample of each row, convert them to JSON Lines or Parquet; for one of each "
            "member, unpack them; if they only describe the other files, move them away."
        )


def _sub_folder_of(key: str) -> str:
    return key.partition("/")[0]


def _classes(groups: SampleGroups[None], names: list[str] | None) -> dict[str, int]:
    """Sub-folders are numbered in the order of their names, unless the names are given, or are all numbers."""
    for key, members in groups.samples.items():
        remedy = "Move it away, or leave --label and --classes out."
        if "cls" in members:
            raise SampleError(f"{members['cls'].name} is a label already. {remedy}")
        if "/" not in key:
            name = next(iter(members.values())).name
            raise SampleError(f"{name} lies in no sub-folder, so it has no label. {remedy}")
    found = sorted({_sub_folder_of(key) for key in groups.samples})
    if names is None:
        if all(name.isdecimal() for name in found):
            return {name: int(name) for name in sorted(found, key=int)}
        names = found
    if len(set(names)) < len(names) or not all(names):
        raise ConfigError(f"--classes must name each class once, but is {','.join(names):.200}.")
    unknown = [name for name in found if name not in names]
    if unknown:
        raise ConfigError(f"The sub-folder {unknown[0]!r} is not in --classes. Add it there, or move it away.")
    return {name: number for number, name in enumerate(names)}
