"""From an image file's bytes to a cropped and resized tensor."""
