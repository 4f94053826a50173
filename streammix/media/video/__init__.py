"""From a video file to a clip: frames chosen by time, cropped and resized."""
