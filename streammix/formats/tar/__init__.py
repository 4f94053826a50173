"""Tar headers, samples, block boundaries and the index: one parser for every use."""
