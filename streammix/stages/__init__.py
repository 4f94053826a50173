"""Run a source's stages (`map`, `select`, `flat_map`, `pack_tokens`, `shuffle` ...) on the samples that a lane reads.

`stage.py` describes stages as frozen data. At run time a sample takes this way:

    Reader -> Intake -> operators -> StageRunner -> Feed or Pool -> Batcher

`Intake` wraps it in an `Item`, which knows its place in the source. `chain.py` builds the operators that change the
item's value. `StageRunner` counts the items that were rejected or failed, and hands on the others. A `Feed` serves them
in that order; a `Pool` holds them, so that a rule of `batching/` can choose among them.
"""
