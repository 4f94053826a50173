"""Shard formats: how the bytes of a file become samples."""
