"""The function behind the `decode_image` stage."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from streammix.errors import ConfigError
from streammix.fields import field_in, lowercase_names
from streammix.media.batch_allocator import empty_image
from streammix.media.files import file_bytes
from streammix.media.images.crops import Size, View
from streammix.media.images.framing import RATIO, SCALE, Framing, Sides
from streammix.media.images.masks import mask_view, read_mask
from streammix.media.images.pictures import open_picture
from streammix.media.images.shapes import OwnShape
from streammix.media.output_fields import OutputFields, is_one_field
from streammix.settings import whole_number


class _Entry(NamedTuple):
    """A field's one value, or one of its list."""

    value: Any
    name: str  # in messages, such as "images[2]"

    def add_to(self, error: Exception) -> None:
        """Tell which file is at fault, since a sample, and more so a packed row, may have many."""
        note = f"in field {self.name!r}"
        if isinstance(self.value, dict) and self.value.get("path"):
            note += f", file {self.value['path']!r:.200}"
        error.add_note(note)


class _Planned(NamedTuple):
    """One image, whose crops are chosen and not yet decoded."""

    entry: _Entry
    original: Size
    size: Size
    views: list[View]
    decode: Callable[[], list[np.ndarray]]


class DecodeImage:
    """Replaces a sample's image file, or each of a list, with a uint8 tensor. Threads may share it."""

    def __init__(
        self,
        field: str,
        size: Sides | Callable[[Any], Sides] | None = None,
        *,
        to: str = "image",
        max_pixels: int | None = None,
        multiple: int = 1,
        views: int | None = None,
        keep: bool = False,
        mask: str | None = None,
        box: str | None = None,
        crop: str = "center",
        scale: Sequence[float] = SCALE,
        ratio: Sequence[float] = RATIO,
        flip: bool = False,
        most_pixels: int,
    ) -> None:
        self._output = OutputFields.of("decode_image", field, to, box, keep, example="jpg;png")
        if mask is not None:
            _check_mask(mask, field, self._output)
        self._framing = Framing(
            "decode_image", size, crop=crop, scale=scale, ratio=ratio, flip=flip, most_pixels=most_pixels
        )
        self._own_shape = OwnShape.of(max_pixels, multiple)
        if size is not None and self._own_shape != OwnShape(None, 1):
            raise ConfigError("decode_image's max_pixels and multiple are for images that keep their shape. Drop size.")
        if size is None and crop == "random":
            raise ConfigError('decode_image\'s crop="random" needs the size to which a crop is scaled. Pass size.')
        if views is not None:
            views = whole_number("decode_image's views", views, 1)
            if views > 1 and crop != "random":
                raise ConfigError('decode_image\'s views would all show the same part. Add a size and crop="random".')
        self._field = field
        self._views = views
        self._mask = mask
        self._most_pixels = most_pixels
        self.is_random = self._framing.is_random

    def __call__(self, sample: Mapping[str, Any], rng: np.random.Generator | None = None) -> dict[str, Any]:
        phases = self.phases(sample, rng)
        while True:
            try:
                next(phases)
            except StopIteration as end:
                return dict(end.value)

    def phases(
        self, sample: Mapping[str, Any], rng: np.random.Generator | None = None
    ) -> Generator[None, None, dict[str, Any]]:
        """Decode in three phases: choose the crops, do the work on pixels, and build the sample.

        It pauses between them, and holds no whole picture meanwhile.
        """
        field = field_in(sample, self._field)
        self._output.check_are_free(sample, field)
        size = self._framing.size_for(sample)
        extension = field.rpartition(".")[2]
        is_list = isinstance(sample[field], list)
        planned = [self._plan(entry, extension, size, rng) for entry in _entries(sample, field, is_list)]
        yield

        arrays = {self._output.to: [self._pixels(image, is_list) for image in planned]}
        if self._mask:
            mask_field = field_in(sample, self._mask)
            arrays[mask_field] = self._masks(_entries(sample, mask_field, is_list), planned)
        if self._output.box:
            arrays[self._output.box] = [self._boxes(image) for image in planned]
        del planned
        yield

        decoded = self._output.carried_over(sample, field)
        for name, values in arrays.items():
            if is_list:
                decoded[name] = [torch.from_numpy(value) for value in values]
            else:
                decoded[name] = torch.from_numpy(values[0])
        return decoded

    def _plan(self, entry: _Entry, extension: str, size: Size | None, rng: np.random.Generator | None) -> _Planned:
        data = file_bytes(*entry)
        try:
            picture = open_picture(data, self._most_pixels, extension)
        except ValueError as error:
            entry.add_to(error)
            raise
        views = [self._framing.view(picture.size, size, rng) for _ in range(self._views or 1)]
        if size is None:
            size = self._own_shape.fit(picture.size)
        return _Planned(entry, picture.size, size, views, picture.parts(views, size))

    def _pixels(self, image: _Planned, is_in_list: bool) -> np.ndarray:
        shape: tuple[int, ...] = (3, *image.size)
        if self._views:
            shape = (self._views, *shape)
        if is_in_list:  # lists are never stacked
            pixels = np.empty(shape, np.uint8)
        else:
            pixels = empty_image(self._output.to, shape)
        try:
            parts = image.decode()
        except ValueError as error:
            image.entry.add_to(error)
            raise
        if self._views:
            np.stack(parts, out=pixels)
        else:
            pixels[...] = parts[0]
        return pixels

    def _masks(self, entries: list[_Entry], images: list[_Planned]) -> list[np.ndarray]:
        if len(entries) != len(images):
            raise ValueError(f"its field {self._mask!r} has {len(entries)} masks for {len(images)} images")
        masks = []
        for (value, name), image in zip(entries, images, strict=True):
            labels = read_mask(value, name, image.original, self._most_pixels)
            masks.append(self._by_view([mask_view(labels, view, image.size) for view in image.views]))
        return masks

    def _boxes(self, image: _Planned) -> np.ndarray:
        return self._by_view([np.array([*image.original, *box, flipped], np.int64) for box, flipped in image.views])

    def _by_view(self, arrays: list[np.ndarray]) -> np.ndarray:
        if self._views:
            return np.stack(arrays)
        return arrays[0]


def _entries(sample: Mapping[str, Any], field: str, images_are_a_list: bool) -> list[_Entry]:
    """One image's mask is one entry, even if it is a list of rows."""
    value = sample[field]
    if images_are_a_list and isinstance(value, list):
        return [_Entry(entry, f"{field}[{place}]") for place, entry in enumerate(value)]
    return [_Entry(value, field)]


def _check_mask(mask: Any, field: str, output: OutputFields) -> None:
    if not is_one_field(mask, "decode_image") or mask in (output.to, output.box) or _overlap(mask, field):
        raise ConfigError(f'decode_image\'s mask must be a field of its own, such as "seg.png", but is {mask!r}.')


def _overlap(one: str, other: str) -> bool:
    """With "jpg;png" and the mask "png", a sample that lacks its JPEG would have its mask for an image."""
    return not lowercase_names(one).isdisjoint(lowercase_names(other))
