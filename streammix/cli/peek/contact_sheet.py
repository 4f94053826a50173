"""Draw a batch: a tile for each sample, under a band in its source's colour."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

from streammix.cli.payloads import DEFAULT_LIMITS, extension, files_in, is_image, is_video, payloads, preview
from streammix.errors import ConfigError
from streammix.media.images.crops import Box, View
from streammix.media.images.pictures import open_picture
from streammix.media.video.inspection import thumbnails
from streammix.storage.files import printable

_COLOURS = ("#0072b2", "#d55e00", "#00805e", "#a8508a", "#8a6d00", "#555555")  # told apart by colour-blind eyes too
_MOST_TILES = 1024
MOST_FRAMES = 16  # of a clip, in its tile
CLIP_SUFFIX = ".frames.png"  # of a field that holds what `frames_side_by_side` drew

# In pixels.
_SMALL_TILE = 48
_LARGE_TILE = 96
_CLIP_TILE = 192
_BORDER = 2
_GAP = 4
_BAND = 28
_CAPTION = 15
_MARGIN = 12

Sample = Mapping[str, Any]


def check_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise ConfigError(f"--image takes a name that ends in .png, .jpg or .webp, but got {path}.")
    if not path.parent.is_dir():
        raise ConfigError(f"The folder for --image, {path.parent}, does not exist. Make it first.")


def draw(batch: Mapping[str, Sequence[Sample]]) -> Image.Image:
    """A very large batch shows the first samples of each source, in proportion."""
    total = sum(map(len, batch.values()))
    shown = {name: samples[: math.ceil(len(samples) * _MOST_TILES / total)] for name, samples in batch.items()}
    pictures = {name: [_picture(sample) for sample in samples] for name, samples in shown.items()}
    all_are_tiny = all(one and max(one.size) <= _SMALL_TILE for group in pictures.values() for one in group)
    side = _SMALL_TILE if all_are_tiny else _LARGE_TILE
    if any(one and max(one.size) > _LARGE_TILE for group in pictures.values() for one in group):
        side = _CLIP_TILE
    column_width = side + 2 * _BORDER + _GAP
    row_height = side + _BORDER + _CAPTION + _GAP
    columns = _columns([len(samples) for samples in shown.values()])
    heights = [_BAND + math.ceil(len(samples) / columns) * row_height + _GAP for samples in shown.values()]

    sheet = Image.new("RGB", (columns * column_width - _GAP + 2 * _MARGIN, sum(heights) + _MARGIN + _GAP), "white")
    pen = ImageDraw.Draw(sheet)
    heading_font = ImageFont.load_default(18)
    font = ImageFont.load_default(11)
    top = _MARGIN
    for (name, samples), colour, height in zip(shown.items(), cycle(_COLOURS), heights):
        heading = f"{name}: {len(batch[name]):,} of {total:,}"
        if len(samples) < len(batch[name]):
            heading += f" (the first {len(samples):,})"
        pen.text((_MARGIN, top), printable(heading), colour, heading_font)
        for position, (sample, picture) in enumerate(zip(samples, pictures[name], strict=True)):
            row, column = divmod(position, columns)
            corner = (_MARGIN + column * column_width, top + _BAND + row * row_height)
            sheet.paste(_tile(sample, picture, side, colour, font), corner)
        top += height
    return sheet


def frames_side_by_side(frames: Sequence[Image.Image]) -> Image.Image:
    """A clip's tile: its frames in rows, in the order of reading."""
    columns = math.ceil(math.sqrt(len(frames)))
    side = _CLIP_TILE // columns
    cells = [ImageOps.contain(frame, (side - 1, side - 1)) for frame in frames]  # which leaves a line between them
    row_height = cells[0].height + 1
    grid = Image.new("RGB", (columns * side, math.ceil(len(cells) / columns) * row_height), "#eeeeee")
    for position, cell in enumerate(cells):
        row, column = divmod(position, columns)
        grid.paste(cell, (column * side, row * row_height))
    return grid


def _tile(sample: Sample, picture: Image.Image | None, side: int, colour: str, font: Any) -> Image.Image:
    """The picture or a card of text, in a frame, over a caption."""
    tile = Image.new("RGB", (side + 2 * _BORDER, side + _BORDER + _CAPTION), colour)
    content = _fitted(picture, side) if picture else _card(sample, side, font)
    tile.paste(content, (_BORDER, _BORDER))
    pen = ImageDraw.Draw(tile)
    caption = _caption(sample, has_picture=bool(picture))
    while pen.textlength(caption, font) > side:
        caption = caption[:-1]
    pen.text((_BORDER + side / 2, _BORDER + side + 1), caption, "white", font, anchor="ma")
    return tile


def _columns(counts: list[int]) -> int:
    """Of the widths that give a landscape sheet, the one that leaves the fewest gaps."""
    least = max(6, round(1.3 * math.sqrt(sum(counts))))
    return min(range(least, least * 3 // 2), key=lambda columns: sum(-count % columns for count in counts))


def _picture(sample: Sample) -> Image.Image | None:
    """Its first image or video, as the decoding stages see it, and no larger than a tile."""
    for field, payload in payloads(sample).items():
        data = files_in(payload)[0]
        if field.endswith(CLIP_SUFFIX):
            return Image.open(io.BytesIO(data))
        if is_video(field, data):
            with suppress(ValueError):
                frames = thumbnails(data, MOST_FRAMES, _LARGE_TILE, DEFAULT_LIMITS.image_pixels)
                return frames_side_by_side([Image.fromarray(frame.transpose(1, 2, 0)) for frame in frames])
        if is_image(field, data):
            with suppress(ValueError):  # its card says why
                picture = open_picture(data, DEFAULT_LIMITS.image_pixels, extension(field, data))
                scale = min(1, _LARGE_TILE / max(picture.size))
                height, width = (max(1, round(side * scale)) for side in picture.size)
                planes = picture.parts([View(Box(0, 0, *picture.size), flipped=False)], (height, width))()[0]
                return Image.fromarray(planes.transpose(1, 2, 0))
    return None


def _fitted(picture: Image.Image, side: int) -> Image.Image:
    # Pictures are only ever enlarged here, and a tiny one is clearest with its pixels showing.
    tile = Image.new("RGB", (side, side), "#eeeeee")
    scale = side / max(picture.size)
    if scale > 1:
        picture = ImageOps.scale(picture, scale, Image.Resampling.NEAREST)
    tile.paste(picture, ((side - picture.width) // 2, (side - picture.height) // 2))
    return tile


def _card(sample: Sample, side: int, font: Any) -> Image.Image:
    """For a sample without a picture: its text, or else what its fields hold."""
    fields = payloads(sample)
    has_broken_image = any(is_image(field, data) or is_video(field, data) for field, data in fields.items())
    if "txt" in fields and not has_broken_image:
        text = preview("txt", fields["txt"], 120)
    else:
        text = " ".join(f"{field}: {preview(field, data, 120)}" for field, data in fields.items())
    card = Image.new("RGB", (side, side), "white")
    lines = textwrap.wrap(printable(text), side // 6, max_lines=side // 13, placeholder="...")
    ImageDraw.Draw(card).multiline_text((3, 1), "\n".join(lines), "black", font, spacing=2)
    return card


def _caption(sample: Sample, has_picture: bool) -> str:
    """Its label, or else the text that goes with its picture, or else its key."""
    fields = payloads(sample)
    if "cls" in fields:
        return printable(preview("cls", fields["cls"], 40))
    if "txt" in fields and has_picture:
        return printable(preview("txt", fields["txt"], 40))
    return printable(sample["__key__"].rpartition("/")[2][:40])
