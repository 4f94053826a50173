"""WebDataset tars.

A tar is a chain of 512-byte *records*. Each member is a header record, and then its payload, padded to whole records.
Members whose names agree up to the first dot, such as `a17.jpg` and `a17.cls`, are one sample. From the bottom up:

    headers      reads headers: one at a time, or all of a buffer's with NumPy
    walk         follows the chain of headers through chunks of bytes, and finds it again after damage
    samples      groups the members into samples
    sequential   reads a whole shard with those
    blocks       reads the samples of a range of bytes, with no index
    offsets      a shortcut for blocks of ordinary samples, which makes no dicts
    probe        looks into a few shards at start-up
    format       the `ShardFormat` that joins them
"""
