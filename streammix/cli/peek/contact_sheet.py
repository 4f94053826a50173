"""Draw a batch: a tile for each sample, under a band in its source's colour."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

from streammix.cli.payloads import DEFAULT_LIMITS, extension, files_in, is_image, payloads, preview
from streammix.errors import ConfigError
from streammix.media.images.crops import Box
from streammix.media.images.pictures import open_picture
from streammix.storage.files import printable

_COLOURS = ("#0072b2", "#d55e00", "#00805e", "#a8508a", "#8a6d00", "#555555")  # told apart by colour-blind eyes too
_MOST_TILES = 1024
_SMALL_TILE, _LARGE_TILE = 48, 96
_BORDER, _GAP, _BAND, _CAPTION, _MARGIN = 2, 4, 28, 15, 12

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
    tiles = {name: [_picture(sample) for sample in samples] for name, samples in shown.items()}
    tiny = all(tile and max(tile.size) <= _SMALL_TILE for group in tiles.values() for tile in group)
    side = _SMALL_TILE if tiny else _LARGE_TILE
    across, down = side + 2 * _BORDER + _GAP, side + _BORDER + _CAPTION + _GAP
    columns = _columns([len(samples) for samples in shown.values()])
    heights = [_BAND + math.ceil(len(samples) / columns) * down + _GAP for samples in shown.values()]
    sheet = Image.new("RGB", (columns * across - _GAP + 2 * _MARGIN, sum(heights) + _MARGIN + _GAP), "white")
    pen, top = ImageDraw.Draw(sheet), _MARGIN
    heading, small = ImageFont.load_default(18), ImageFont.load_default(11)
    for (name, samples), colour, height in zip(shown.items(), cycle(_COLOURS), heights):
        part = f" (the first {len(samples):,})" if len(samples) < len(batch[name]) else ""
        pen.text((_MARGIN, top), printable(f"{name}: {len(batch[name]):,} of {total:,}{part}"), colour, heading)
        for place, (sample, picture) in enumerate(zip(samples, tiles[name], strict=True)):
            x, y = _MARGIN + place % columns * across, top + _BAND + place // columns * down
            pen.rectangle((x, y, x + across - _GAP - 1, y + down - _GAP - 1), colour)
            sheet.paste(_fitted(picture, side) if picture else _card(sample, side, small), (x + _BORDER, y + _BORDER))
            caption = _caption(sample, bool(picture))
            while pen.textlength(caption, small) > side:
                caption = caption[:-1]
            pen.text((x + _BORDER + side / 2, y + _BORDER + side + 1), caption, "white", small, anchor="ma")
        top += height
    return sheet


def _columns(counts: list[int]) -> int:
    """Of the widths that give a landscape sheet, the one that leaves the fewest gaps."""
    least = max(6, round(1.3 * math.sqrt(sum(counts))))
    return min(range(least, least * 3 // 2), key=lambda columns: sum(-count % columns for count in counts))


def _picture(sample: Sample) -> Image.Image | None:
    """Its first image, as the decoding stages see it, and no larger than a tile."""
    for field, payload in payloads(sample).items():
        data = files_in(payload)[0]
        if is_image(field, data):
            with suppress(ValueError):  # its card says why
                picture = open_picture(data, DEFAULT_LIMITS.image_pixels, extension(field, data))
                scale = min(1, _LARGE_TILE / max(picture.size))
                height, width = (max(1, round(side * scale)) for side in picture.size)
                planes = picture.part(Box(0, 0, *picture.size), (height, width), False)()
                return Image.fromarray(planes.transpose(1, 2, 0))
    return None


def _fitted(picture: Image.Image, side: int) -> Image.Image:
    # Pictures are only ever enlarged here, and a tiny one is clearest with its pixels showing.
    tile = Image.new("RGB", (side, side), "#eeeeee")
    scale = side / max(picture.size)
    picture = ImageOps.scale(picture, scale, Image.Resampling.NEAREST) if scale > 1 else picture
    tile.paste(picture, ((side - picture.width) // 2, (side - picture.height) // 2))
    return tile


def _card(sample: Sample, side: int, font: Any) -> Image.Image:
    """For a sample without a picture: its text, or else what its fields hold."""
    fields = payloads(sample)
    told = [f"{field}: {preview(field, data, 120)}" for field, data in fields.items()]
    text = (
        preview("txt", fields["txt"], 120)
        if "txt" in fields and not any(map(is_image, fields, fields.values()))
        else " ".join(told)
    )
    card = Image.new("RGB", (side, side), "white")
    lines = textwrap.wrap(printable(text), side // 6, max_lines=side // 13, placeholder="...")
    ImageDraw.Draw(card).multiline_text((3, 1), "\n".join(lines), "black", font, spacing=2)
    return card


def _caption(sample: Sample, has_picture: bool) -> str:
    field = next((field for field in ("cls", "txt")[: 1 + has_picture] if field in sample), None)
    return printable(preview(field, sample[field], 40) if field else sample["__key__"].rpartition("/")[2][:40])
