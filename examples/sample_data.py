"""Write small stand-ins for the data that the manual's pages read, into data/.

python examples/sample_data.py photos chats
"""

import io
import json
import random
import struct
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from webdataset import TarWriter

from streammix import IndexedShards

SHARDS = Path(__file__).resolve().parent.parent / "shards"
DATA = Path("data")


def new(name: str) -> Path:
    (path := DATA / name).parent.mkdir(parents=True, exist_ok=True)
    return path


def write_lines(name: str, rows) -> None:
    new(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def files(draw: random.Random) -> None:
    """Image files, in a folder for each class."""
    for name in ("handwritten", "printed"):
        for digit in IndexedShards(SHARDS / name).decode():
            new(f"files/{name}/{digit['cls']}/{digit['__key__']}.png").write_bytes(digit["png"])


def manifest(draw: random.Random) -> None:
    """Rows that name up to three of those files, all of one digit. One row names a file that is not there."""
    files(draw)
    root = DATA / "files"
    by_label = [sorted(root.glob(f"*/{label}/*.png")) for label in range(10)]
    rows = []
    for _ in range(499):
        label = draw.randrange(10)
        paths = draw.sample(by_label[label], draw.randint(0, 3))
        rows.append({"images": [str(path.relative_to(root)) for path in paths], "label": label})
    write_lines("manifest.jsonl", [*rows, {"images": ["lost.png"], "label": 0}])


def tables(draw: random.Random) -> None:
    """A CSV file with the paths of those files, and an Arrow file with their bytes."""
    import pyarrow.csv
    import pyarrow.feather

    files(draw)
    root = DATA / "files"
    paths = sorted(root.glob("handwritten/*/*.png"))
    labels = [int(path.parent.name) for path in paths]
    with_paths = pyarrow.table({"png": [str(path.relative_to(root)) for path in paths], "label": labels})
    pyarrow.csv.write_csv(with_paths, new("digits.csv"))
    with_bytes = pyarrow.table({"png": [path.read_bytes() for path in paths], "label": labels})
    pyarrow.feather.write_feather(with_bytes, new("digits.arrow"), compression="uncompressed")


def photos(draw: random.Random) -> None:
    """Tars as img2dataset writes them, with one cut JPEG, and a file of newer captions for each tar of photos."""
    for name, origin in (("photos", "handwritten"), ("drawings", "printed")):
        digits = list(IndexedShards(SHARDS / origin).decode("pil"))
        for number in range(2):
            captions = []
            with TarWriter(str(new(f"{name}/{number:04d}.tar"))) as shard:
                for digit in digits[number::2]:
                    size = {"width": draw.randint(200, 400), "height": draw.randint(200, 400)}
                    digit["png"].resize((size["width"], size["height"])).save(file := io.BytesIO(), "JPEG")
                    key, jpg = digit["__key__"], file.getvalue()[: 700 if digit is digits[7] else None]
                    shard.write({"__key__": key, "jpg": jpg, "txt": "a digit", "json": size})
                    captions.append({"key": key, "caption": f"the digit {digit['cls']}", "score": draw.random()})
            if name == "photos":
                write_lines(f"captions/{number:04d}.jsonl", captions)


def segments(draw: random.Random) -> None:
    """Pictures of digits, each with a mask that labels its ink 1 and its background 0."""
    with TarWriter(str(new("segments/0000.tar"))) as shard:
        for digit in IndexedShards(SHARDS / "printed").decode("pil"):
            picture = digit["png"].resize((draw.randint(200, 400), draw.randint(200, 400)))
            mask = picture.convert("L").point(lambda level: level > 127)
            shard.write({"__key__": digit["__key__"], "jpg": picture, "seg.png": mask})


def films(draw: random.Random) -> None:
    """Videos of 5 s, in which a digit slides across the screen."""
    import av

    with TarWriter(str(new("films/0000.tar"))) as shard:
        for digit in list(IndexedShards(SHARDS / "printed").decode("pil"))[:12]:
            picture = np.asarray(digit["png"].resize((160, 120)))
            with av.open(mp4 := io.BytesIO(), "w", "mp4") as file:
                stream = file.add_stream("libx264", 24, {"g": "24"}, width=160, height=120)
                for shift in range(120):
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, shift, 1))))
                file.mux(stream.encode(None))
            shard.write({"__key__": digit["__key__"], "mp4": mp4.getvalue(), "txt": f"a sliding {digit['cls']}"})


def text(draw: random.Random) -> None:
    """Python's reference as Parquet, and this project's examples as JSON Lines."""
    import pyarrow.parquet

    parts = [part for topic in topics.values() for part in topic.split("\n\n\n")]
    pyarrow.parquet.write_table(pyarrow.table({"text": parts}), new("web/0000.parquet"), row_group_size=8)
    write_lines("code/0000.jsonl", ({"text": path.read_text()} for path in sorted(Path(__file__).parent.glob("*.py"))))


def tokens(draw: random.Random) -> None:
    """Documents of random GPT-2 tokens, each with the end token, in a .bin and an .idx as Megatron writes them."""
    documents = [[*draw.choices(range(50256), k=draw.randint(50, 900)), 50256] for _ in range(1000)]
    np.concatenate(documents).astype("<u2").tofile(new("tokens/web.bin"))
    lengths = np.array([len(document) for document in documents], "<i4")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    offsets = 2 * (lengths.cumsum(dtype="<i8") - lengths)
    starts = np.arange(len(lengths) + 1, dtype="<i8")
    new("tokens/web.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + starts.tobytes())


def chats(draw: random.Random) -> None:
    for name, task, solve in (("sums", "Add", sum), ("sorting", "Sort", sorted)):
        lists = [draw.sample(range(100), draw.randint(2, 12)) for _ in range(500)]
        write_lines(f"{name}/0000.jsonl", ({"prompt": f"{task} {one}.", "answer": str(solve(one))} for one in lists))


def image_chats(draw: random.Random) -> None:
    """Chats that each name one to three image files."""
    digits = list(IndexedShards(SHARDS / "printed").decode("pil"))
    for number, digit in enumerate(digits):
        picture = digit["png"].resize((draw.randint(60, 400), draw.randint(60, 400)))
        picture.save(new(f"image_chats/images/{number}.jpg"))
    rows = []
    for _ in range(500):
        numbers = draw.sample(range(len(digits)), draw.randint(1, 3))
        answer = " ".join(str(digits[number]["cls"]) for number in numbers)
        rows.append({"images": [f"{number}.jpg" for number in numbers], "question": "Read these.", "answer": answer})
    write_lines("image_chats/0000.jsonl", rows)


def speech(draw: random.Random) -> None:
    """Recordings of a tone, with the times and texts of their segments."""
    import av

    for language in ("en", "de"):
        with TarWriter(str(new(f"speech/{language}/0000.tar"))) as shard:
            for number in range(40):
                times = np.cumsum([0] + [draw.uniform(0.5, 4) for _ in range(10)])
                cuts = [{"start": times[n], "end": times[n + 1], "text": "la"} for n in range(10)]
                tone = np.sin(np.arange(times[-1] * 16_000) / 8) / 2
                frame = av.AudioFrame.from_ndarray(tone[None], "dbl", "mono")
                frame.sample_rate = 16_000
                with av.open(flac := io.BytesIO(), "w", "flac") as file:
                    stream = file.add_stream("flac", 16_000, layout="mono")
                    file.mux([*stream.encode(frame), *stream.encode(None)])
                shard.write({"__key__": f"{number:04d}", "flac": flac.getvalue(), "json": {"segments": cuts}})


if __name__ == "__main__":
    kinds = (files, films, manifest, tables, photos, segments, text, tokens, chats, image_chats, speech)
    writers = {writer.__name__: writer for writer in kinds}
    if not sys.argv[1:] or set(sys.argv[1:]) - set(writers):
        sys.exit(f"Name some of: {', '.join(writers)}.")
    for name in sys.argv[1:]:
        writers[name](random.Random(name))
