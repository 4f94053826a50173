"""The decode stage: webdataset's decoders, less the ones that unpickle, and with a bound on expansion."""

import gzip
import io
from collections.abc import Callable, Iterable
from typing import Any

from streammix.errors import ConfigError
from streammix.formats.rows import embedded_file
from streammix.pipeline.fields import Fields, checked_dict
from streammix.pipeline.media import Audio, Tensors, check_expansion

Handler = str | Callable[[str, bytes], Any]

_PICKLED = ("pkl", "pickle", "pyd", "pth")
_SPECS: dict[str, Callable[[int], Callable[[str, bytes], Any]]] = {"audio": Audio, "pth": Tensors}


class Decode:
    def __init__(
        self, handlers: Iterable[Handler], only: str | Iterable[str] | None, allow_pickle: bool, expanded_bytes: int
    ) -> None:
        from webdataset import autodecode

        self._handlers: list[Callable[[str, bytes], Any]] = []
        for handler in handlers:
            if isinstance(handler, str) and handler in autodecode.imagespecs:
                handler = autodecode.ImageHandler(handler)
            elif isinstance(handler, str) and handler in _SPECS:
                handler = _SPECS[handler](expanded_bytes)
            if isinstance(handler, str) or not callable(handler):
                specs = ", ".join([*autodecode.imagespecs, *_SPECS])
                raise ConfigError(f"decode takes functions of (name, data) and the specs {specs}, but got {handler!r}.")
            self._handlers.append(handler)
        self.is_custom = not all(isinstance(one, autodecode.ImageHandler | Audio | Tensors) for one in self._handlers)
        choices = () if not only else Fields.of(only, "only").choices
        self._only = None if only is None else {name.lower() for choice in choices for name in choice}
        self._basic = {name: fn for name, fn in autodecode.decoders.items() if allow_pickle or name not in _PICKLED}
        self._continue = autodecode.Continue
        self._expanded_bytes = expanded_bytes

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        decoded = dict(checked_dict(sample))
        for field, value in sample.items():
            file = (field, value) if type(value) is bytes else embedded_file(value)
            if file and not field.startswith("__") and (self._only is None or field.lower() in self._only):
                try:
                    decoded[field] = self._decode("." + file[0], file[1])
                except Exception as error:
                    error.add_note(f"in field {field!r}")
                    raise
        return decoded

    def _decode(self, name: str, data: bytes) -> Any:
        if name.endswith(".gz") and data.startswith(b"\x1f\x8b"):
            name, data = name.removesuffix(".gz"), self._expand(data)
        for handler in self._handlers:
            result = handler(name, data)
            if isinstance(result, self._continue):
                name, data = result.key, result.data
            elif result is not None:
                return result
        basic = self._basic.get(name.rpartition(".")[2])
        return basic(data) if basic else data

    def _expand(self, data: bytes) -> bytes:
        expanded = io.BytesIO()
        with gzip.open(io.BytesIO(data)) as stream:
            while expanded.write(stream.read(1 << 20)):
                check_expansion(expanded.tell(), self._expanded_bytes)
        return expanded.getvalue()
