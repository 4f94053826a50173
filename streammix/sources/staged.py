"""The base class of all sources, with the stages that give one sample for each sample."""

import copy
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from dataclasses import replace
from functools import reduce, wraps
from typing import Any, Literal, Self, TypeVar, cast

from streammix.errors import ConfigError
from streammix.fields import Fields
from streammix.formats.rows import sound
from streammix.media.decode import Decode, Handler
from streammix.media.images.decoder import DecodeImage
from streammix.media.images.framing import RATIO, SCALE, Sides
from streammix.media.video.decoder import DecodeVideo
from streammix.media.video.timing import Timing
from streammix.readers.reader import Data
from streammix.runtime.epochs import EpochCounter
from streammix.settings import Cache, Limits
from streammix.stages.fetch import Fetch
from streammix.stages.fields import MapFields, Rename
from streammix.stages.source import Source
from streammix.stages.stage import OnError, Pipeline, Stage, StageCall
from streammix.storage.store import Access

Method = TypeVar("Method", bound=Callable[..., Any])

# Where and how files are reached is no part of a mix's identity: replicas may differ in it, and it holds secrets.
_REACHING_FILES = ("root", "storage_options", "cache")


def source_of(staged: "Staged") -> Source:
    """Its data and stages. This is a function, since any attribute without an underscore would be public."""
    return staged._source  # noqa: SLF001


def first_stages(fields: str | Iterable[str] | None, on_error: str, limits: Limits) -> Pipeline:
    """The pipeline that a source of shards begins with, from its public arguments."""
    if on_error not in ("raise", "skip"):
        raise ConfigError(f'on_error must be "raise" or "skip", but is {on_error!r}.')
    pipeline = Pipeline((), on_error == "skip", limits)
    if fields is None:
        return pipeline
    required = Fields.of(fields, "fields")
    call = StageCall("fields=", {"fields": required.choices})
    return replace(pipeline, stages=(Stage("fields=", required.require),), calls=(call,))


def refusing_flaws(pipeline: Pipeline) -> Pipeline:
    """Begin with a stage that refuses the rows which the reader has marked as flawed. Its time counts as reading."""
    return replace(pipeline, stages=(Stage("read=", sound), *pipeline.stages))


def stage_method(method: Method) -> Method:
    """Decorates each public method that adds a stage. It notes the call in the new source's pipeline."""
    signature = inspect.signature(method)

    @wraps(method)
    def recording(self: "Staged", /, *positional: Any, **named: Any) -> Any:
        positional = tuple(_reusable(value) for value in positional)
        named = {name: _reusable(value) for name, value in named.items()}
        staged = method(self, *positional, **named)

        arguments = {}
        for name, value in signature.bind(self, *positional, **named).arguments.items():
            default = signature.parameters[name].default
            is_default = type(value) is type(default) and value == default
            if name != "self" and name not in _REACHING_FILES and not is_default:
                arguments[name] = _recorded(value)
        source = source_of(staged)
        calls = (*source.pipeline.calls, StageCall(method.__name__, arguments))
        vars(staged).update(_source=source._replace(pipeline=replace(source.pipeline, calls=calls)))
        return staged

    return cast(Method, recording)


def _reusable(value: Any) -> Any:
    """A generator can be read only once, and neither it nor `dict.keys()` can be pickled for a worker."""
    if isinstance(value, Iterator | MappingView) and not callable(value):
        return tuple(cast(Iterable[Any], value))
    return value


def _recorded(value: Any) -> Any:
    """An argument as a `StageCall` holds it."""
    if isinstance(value, Staged):  # a joined source, whose files are in the fingerprint already
        pipeline = source_of(value).pipeline
        return pipeline.calls, pipeline.skips
    if isinstance(value, Mapping) and not callable(value):
        return tuple(value.items())
    if isinstance(value, list):
        return tuple(value)
    return value


class Staged:
    """A source that takes stages. Each method returns a new source, and stages run in the written order."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._epochs = EpochCounter()

    def __repr__(self) -> str:
        return repr(self._source)

    def set_epoch(self, epoch: int) -> None:
        """Outside a mix, choose the pass: its order, and the draws of stages with `rng=True`.

        Without this call each iteration is the next epoch. After it, only another call moves the epoch.
        """
        self._epochs.choose(epoch)

    def _then(self, *stages: Stage, **changes: Any) -> Self:
        """A copy of this source with more stages. `changes` are to other fields of its pipeline."""
        pipeline = reduce(Pipeline.then, stages, self._source.pipeline)
        pipeline = replace(pipeline, **changes)
        staged = copy.copy(self)
        vars(staged).update(_source=self._source._replace(pipeline=pipeline), _epochs=EpochCounter(self._epochs.chosen))
        return staged

    def _with_data(self, data: Data, *stages: Stage) -> Self:
        """A copy of this source with other data, and with more stages."""
        staged = self._then(*stages)
        vars(staged).update(_source=source_of(staged)._replace(data=data))
        return staged

    @stage_method
    def fetch(
        self,
        field: str,
        *,
        root: str | os.PathLike[str],
        lazy: bool = False,
        threads: int = 32,
        storage_options: Mapping[str, Any] | None = None,
        cache: Cache | str | os.PathLike[str] | None = None,
        on_error: OnError | None = None,
    ) -> Self:
        """Replace the path in `field`, or each path of a list, with `{"bytes": ..., "path": ...}` for the decoders.

        None stays None. A file that is missing, or a path that leads outside `root`, is a `SampleError`.

        >>> from streammix import Stream
        >>> [row] = Stream([{"notes": "README.md"}], split=True).fetch("notes", root="shards")
        >>> row["notes"]["path"], row["notes"]["bytes"][:1]
        ('README.md', b'#')

        Args:
            root: the folder that holds the files, as a path or URL.
            lazy: "bytes" is a file object that fetches only what is read of it, as `decode_video` wants.
            threads: how many files are fetched at once.
            storage_options, cache: as for `Shards`. Those of the source do not apply to `root`.
            on_error: as for `map`.
        """
        access = Access.of(storage_options, cache, self._source.pipeline.limits)
        fetch = Fetch.of(field, root, access, lazy, threads)
        stage = Stage.of("fetch", fetch, custom=False, threads=threads, on_error=on_error)
        return self._then(replace(stage, opens=fetch.open))

    @stage_method
    def decode(
        self,
        *handlers: Handler,
        only: str | Iterable[str] | None = None,
        allow_pickle: bool = False,
        threads: int = 1,
        on_error: OnError | None = None,
    ) -> Self:
        """Decode the fields that are still bytes, by their extension: `cls`, `txt`, `json`, `npy` and so on.

        A column of `bytes` and `path`, as the Hugging Face Hub stores images and audio, is decoded by its content.
        So is a list of them. Images come upright and in 8 bits, with the pixels that `decode_image` crops.

        Args:
            handlers: an image spec of webdataset's ("pil", "rgb8", "torchrgb", ...), without which images stay bytes;
                "audio", for flac, wav, mp3, m4a and more, as `(float32 tensor [channels, frames], rate)`; "pth", for
                tensors in pth and pt, loaded without running code; or functions of `(name, data)` that return None for
                the fields that are not theirs.
            only: the fields to decode now, so that one can filter on `json` before paying for the image.
            allow_pickle: decode `pkl`, `pickle`, `pyd` and `pth` too, which runs whatever code they hold.
            threads, on_error: as for `map`.
        """
        decode = Decode(handlers, only, allow_pickle, self._source.pipeline.limits)
        return self._then(Stage.of("decode", decode, custom=decode.is_custom, threads=threads, on_error=on_error))

    @stage_method
    def decode_image(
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
        crop: Literal["center", "random"] = "center",
        scale: Sequence[float] = SCALE,
        ratio: Sequence[float] = RATIO,
        flip: bool = False,
        threads: int = 1,
        on_error: OnError | None = None,
    ) -> Self:
        """Replace the image file in `field` with `to`: an upright, antialiased uint8 RGB tensor [3, height, width].

        A list of files gives a list.

        >>> from streammix import IndexedShards
        >>> IndexedShards("shards/printed").decode_image("jpg;png", 32, crop="random", flip=True)[0]["image"].shape
        torch.Size([3, 32, 32])

        Args:
            size: a side, (height, width), or a function of the sample alone that gives either. Without it the image
                keeps its shape, shrunk to `max_pixels`, with its sides rounded down to `multiple`.
            views: so many random crops from one decode, as [views, 3, height, width].
            keep: leave `field` in the sample, for a further stage.
            mask: the field of a label image. It gets the same crop and flip, and becomes int64 [height, width].
            box: a field for [height, width, top, left, crop height, crop width, flipped] in the upright original.
            crop: "center" takes the largest middle part of that shape. "random" takes a share of the area within
                `scale`, whose width over its height is within `ratio`.
            flip: mirror half of the images. The draws are those of `map(rng=True)`.
            threads, on_error: as for `map`.
        """
        pipeline = self._source.pipeline
        earlier_masks = [call.arguments.get("mask") for call in pipeline.calls if call.method == "decode_image"]
        if mask is not None and mask in earlier_masks:
            raise ConfigError(f"The mask {mask!r} is cropped already. Copy it to a second field in a map before that.")
        decode = DecodeImage(
            field,
            size,
            to=to,
            max_pixels=max_pixels,
            multiple=multiple,
            views=views,
            keep=keep,
            mask=mask,
            box=box,
            crop=crop,
            scale=scale,
            ratio=ratio,
            flip=flip,
            most_pixels=pipeline.limits.image_pixels,
        )
        stage = Stage.of("decode_image", decode, custom=False, rng=decode.is_random, threads=threads, on_error=on_error)
        return self._then(replace(stage, phases=decode.phases))

    @stage_method
    def decode_video(
        self,
        field: str,
        size: Sides | Callable[[Any], Sides],
        *,
        frames: int,
        fps: float | None = None,
        start: Literal["first", "center", "random"] | Callable[[Any], float] = "first",
        to: str = "video",
        box: str | None = None,
        crop: Literal["center", "random"] = "center",
        scale: Sequence[float] = SCALE,
        ratio: Sequence[float] = RATIO,
        flip: bool = False,
        keep: bool = False,
        threads: int = 1,
        on_error: OnError | None = None,
    ) -> Self:
        """Replace the video file in `field` with `to`: an upright uint8 RGB tensor [frames, 3, height, width].

        Frame `i` is the one on screen at `start + i / fps`. A still image gives a clip whose frames all show it.

        >>> from streammix import IndexedShards
        >>> IndexedShards("shards/printed").decode_video("mp4;png", 32, frames=4, fps=8)[0]["video"].shape
        torch.Size([4, 3, 32, 32])

        Args:
            fps: the clip's frames a second. Without it, they are spread evenly over the whole video.
            start: where the clip lies in the video, or a function of the sample that gives seconds.
            size, box, crop, scale, ratio, flip, keep: as for `decode_image`, with one crop for the whole clip.
            threads, on_error: as for `map`.
        """
        timing = Timing(frames, fps, start)
        limits = self._source.pipeline.limits
        cropping = {"crop": crop, "scale": scale, "ratio": ratio, "flip": flip}
        decode = DecodeVideo(field, size, timing, to=to, box=box, keep=keep, limits=limits, **cropping)
        custom = callable(size) or callable(start)
        return self._then(
            Stage.of("decode_video", decode, custom=custom, rng=decode.is_random, threads=threads, on_error=on_error)
        )

    @stage_method
    def map(
        self, fn: Callable[..., Any], *, rng: bool = False, threads: int = 1, on_error: OnError | None = None
    ) -> Self:
        """Replace each sample with `fn(sample)`.

        What `fn` draws from the global generators of `random`, NumPy and torch is reproducible. In a stream, returning
        None drops the sample, though `select` is the better filter.

        Args:
            rng: call `fn(sample, rng)` with a NumPy generator that depends only on the seed, the source, the pass and
                the sample.
            threads: run it on so many threads, with the same results in the same order. Only `rng`'s draws repeat.
            on_error: "raise" or "skip", for this stage instead of the source's choice.
        """
        return self._then(Stage.of("map", fn, rng=rng, threads=threads, on_error=on_error))

    @stage_method
    def map_dict(self, **fns: Callable[[Any], Any]) -> Self:
        """Replace each named field with its function's result: `map_dict(image=augment)`."""
        return self._then(Stage.of("map_dict", MapFields.of(fns).apply))

    @stage_method
    def rename(self, **fields: str) -> Self:
        """Give fields new names, and keep the others: `rename(image="jpg;png")`."""
        return self._then(Stage("rename", Rename.of(fields).apply))

    @stage_method
    def to_tuple(self, *fields: str) -> Self:
        """Replace each sample with a tuple of these fields. "jpg;png" takes whichever is there."""
        names = Fields.of(fields, "to_tuple")
        return self._then(Stage("to_tuple", names.pick), names_pad=("__pad__",) in names.choices)
