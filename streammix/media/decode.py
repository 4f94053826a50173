"""The decode stage: webdataset's decoders without those that unpickle, ours for media, and bounds on expansion."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from streammix.errors import ConfigError
from streammix.fields import checked_dict, lowercase_names
from streammix.formats.json_limits import read_json
from streammix.media.expansion import gunzip, read_npy, read_npz
from streammix.media.handlers import Audio, Images, Tensors
from streammix.media.kinds import holds_hub_files, hub_extension, is_hub_file
from streammix.settings import Limits
from streammix.storage.ranged_file import RangedFile

Handler = str | Callable[[str, bytes], Any]

_PICKLED = ("pkl", "pickle", "pyd", "pth")
_SPECS: dict[str, Callable[[int], Callable[[str, bytes], Any]]] = {"audio": Audio, "pth": Tensors}


class Decode:
    def __init__(
        self, handlers: Iterable[Handler], only: str | Iterable[str] | None, allow_pickle: bool, limits: Limits
    ) -> None:
        from webdataset import autodecode

        self._handlers = [_handler(given, limits) for given in handlers]
        self.is_custom = not all(isinstance(one, Images | Audio | Tensors) for one in self._handlers)
        self._only = None if only is None else lowercase_names(only)
        # webdataset's decoders by extension, for the fields that no handler takes
        self._basic = {name: fn for name, fn in autodecode.decoders.items() if allow_pickle or name not in _PICKLED}
        self._basic.update(npy=read_npy, npz=partial(read_npz, most=limits.expanded_bytes))
        self._basic.update(json=read_json, jsn=read_json)
        self._continue = autodecode.Continue
        self._expanded_bytes = limits.expanded_bytes

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        decoded = dict(checked_dict(sample))
        for field, value in sample.items():
            is_file = type(value) is bytes or type(value) is RangedFile or holds_hub_files(value)
            if not is_file or field.startswith("__"):
                continue
            if self._only is not None and field.lower() not in self._only:
                continue
            try:
                decoded[field] = self._decode_field(field, value)
            except Exception as error:
                error.add_note(f"in field {field!r}")
                raise
        return decoded

    def _decode_field(self, field: str, value: Any) -> Any:
        if type(value) is bytes or type(value) is RangedFile:
            return self._decode("." + field, value)
        if type(value) is list:
            return self._decode_listed(field, value)
        return self._decode_hub_file(field, value)

    def _decode_listed(self, field: str, value: Any) -> Any:
        """A file that no handler takes stays as it is, for a later stage."""
        if type(value) is list:
            return [self._decode_listed(field, one) for one in value]
        if not is_hub_file(value):
            return value
        decoded = self._decode_hub_file(field, value)
        if decoded is value["bytes"]:
            return value
        return decoded

    def _decode_hub_file(self, field: str, file: dict[str, Any]) -> Any:
        takes_sound = not all(isinstance(one, Images | Tensors) for one in self._handlers)
        return self._decode("." + hub_extension(file, field, may_be_sound=takes_sound), file["bytes"])

    def _may_decode(self, name: str, file: RangedFile) -> bool:
        """A user's handler can tell only from the bytes."""
        if self.is_custom or name.endswith(".gz") or name.rpartition(".")[2] in self._basic:
            return True
        return any(one.takes(name, file) for one in self._handlers if isinstance(one, Images | Audio | Tensors))

    def _decode(self, name: str, data: bytes | RangedFile) -> Any:
        if not isinstance(data, bytes):
            if not self._may_decode(name, data):
                return data  # unread, so that a later stage can fetch just a part of it
            data = data.copy().getvalue()
        if name.endswith(".gz") and data.startswith(b"\x1f\x8b"):
            name = name.removesuffix(".gz")
            data = gunzip(data, self._expanded_bytes)
        for handler in self._handlers:
            result = handler(name, data)
            if isinstance(result, self._continue):
                name, data = result.key, result.data
            elif result is not None:
                return result
        basic = self._basic.get(name.rpartition(".")[2])
        if basic is None:
            return data
        return basic(data)


def _handler(given: Handler, limits: Limits) -> Callable[[str, bytes], Any]:
    from webdataset.autodecode import imagespecs

    if callable(given):
        return given
    if isinstance(given, str) and given in imagespecs:
        library, numbers, mode = imagespecs[given]
        return Images(library, numbers, mode, limits.image_pixels)
    if isinstance(given, str) and given in _SPECS:
        return _SPECS[given](limits.expanded_bytes)
    specs = ", ".join([*imagespecs, *_SPECS])
    raise ConfigError(f"decode takes functions of (name, data) and the specs {specs}, but got {given!r}.")
