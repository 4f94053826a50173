"""With this folder on PYTHONPATH, an unchanged example gets the recording Loader in every process that it starts.

Under HARD_MIX=1, its sources also get a filter and a pool, and its weights change while it runs.
"""

import gc
import os

import streammix

# These short jobs spend most of their time in imports, and by default a quarter of that in garbage collections.
gc.set_threshold(200_000)

_look_up = streammix.__getattr__


def _look_up_recording(name):
    # Lazy, so that a framework's helper processes do not import torch.
    if name == "Loader":
        from tests.examples.trainers.recording import RecordingLoader

        return RecordingLoader
    if name == "Mix" and os.environ.get("HARD_MIX"):
        from tests.examples.trainers.hard_mix import hard_mix

        return hard_mix
    return _look_up(name)


streammix.__getattr__ = _look_up_recording
