"""Decoders for images, sound and other fields."""
