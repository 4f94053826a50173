"""With this folder on PYTHONPATH, an unchanged example gets the recording Loader in every process that it starts."""

import gc

import streammix

# These short jobs spend most of their time in imports, and by default a quarter of that in garbage collections.
gc.set_threshold(200_000)

_look_up = streammix.__getattr__


def _look_up_recording(name):
    # Lazy, so that a framework's helper processes do not import torch.
    if name != "Loader":
        return _look_up(name)
    from tests.examples.trainers.recording import RecordingLoader

    return RecordingLoader


streammix.__getattr__ = _look_up_recording
