"""The private names of Hugging Face's streaming datasets and of webdataset's pipelines."""


def has_shuffle_buffer(iterable: object) -> bool:
    """Hugging Face's `shuffle` leaves its buffer out of the state, which a trial on a few items need not show."""
    parts = [getattr(iterable, name, None) for name in ("_ex_iterable", "ex_iterable")]
    parts += getattr(iterable, "ex_iterables", ())
    buffered = type(iterable).__name__ == "BufferShuffledExamplesIterable"
    return buffered or any(has_shuffle_buffer(part) for part in parts if part is not None)


def is_split_by_node(iterable: object) -> bool:
    return bool(getattr(iterable, "_distributed", None))


def is_webdataset_shuffle(stage: object) -> bool:
    from webdataset import filters

    return isinstance(stage, filters.FilterFunction) and stage.f is filters._shuffle
