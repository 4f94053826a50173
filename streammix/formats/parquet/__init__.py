"""Parquet, by pyarrow, which is imported only when a file is read."""
