"""One digest for all that decides a mix's batches, so that a replica of another mix is noticed."""

from streammix.pipeline.feed import Source
from streammix.readers.dataset import DatasetData
from streammix.run.lane import LocalSupply
from streammix.service import first_format
from streammix.service.protocol import Identity
from streammix.service.traits import digest_of, settings_of


def identity_of(supply: LocalSupply, tag: str = "") -> Identity:
    """Stored cursors hold it, so what a later release adds must count only where it is used."""
    whole = digest_of([supply.blueprint, [_described(source) for source in supply.sources.values()], tag])[:16]
    return Identity(whole, first_format.id_of(supply) if first_format.fits(supply) and not tag else whole)


def _described(source: Source) -> object:
    data, pipeline = source.data, source.pipeline
    # Replicas may have other numbers of threads. That changes a batch only through which draws a sample gets.
    stages = [settings_of(one) | {"threads": 0, "randomness": one.randomness == "rng"} for one in pipeline.stages]
    options = {name for name, value in vars(data).items() if value is True}
    # A dataset's attributes tell where its files lie, which may differ.
    code = type(data.dataset) if isinstance(data, DatasetData) else None
    return stages, pipeline.skips, pipeline.draws and pipeline.draws_by_item, options, code
