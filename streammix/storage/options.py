"""Check `storage_options` for names that the storage client would ignore without a word."""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from streammix.errors import ConfigError
from streammix.storage.files import is_local, origin_of, show
from streammix.storage.filesystems import family_of, filesystem_class

_READ_AHEAD = {"block_size", "blocksize", "cache_options", "cache_type", "fill_cache"}
_FSSPEC_OWN = {"batch_size", "listings_expiry_time", "max_paths", "skip_instance_cache", "use_listings_cache"}
_LENIENT_FAMILIES = ("gcs", "azure", "hf")  # the other clients refuse an unknown option themselves


def check_storage_options(urls: Iterable[str], options: Mapping[str, Any]) -> None:
    """Refuse the options that no client of these URLs knows, and warn of those that cannot change what is read."""
    if not options:
        return
    urls = list(urls)
    remote = list({origin_of(url): url for url in urls if not is_local(url)}.values())
    if not remote:
        _warn_of_no_effect(set(options), urls[0], "it is local")
        return
    read_ahead = {name for name in options if name.removeprefix("default_") in _READ_AHEAD}
    unknown = set.intersection(*(_unknown_options(url, options) for url in remote)) - read_ahead
    if unknown:
        remedy = "Check their spelling, or leave them out."
        if "revision" in unknown:
            remedy = "Put the revision in the URL, as in hf://datasets/OWNER/NAME@REVISION/PATH."
        raise ConfigError(f"The client of {show(remote[0])} does not know storage_options {sorted(unknown)}. {remedy}")
    if read_ahead:
        _warn_of_no_effect(read_ahead, remote[0], "reads are of exact ranges")


def _warn_of_no_effect(names: set[str], url: str, why: str) -> None:
    warnings.warn(f"storage_options {sorted(names)} have no effect on {show(url)}: {why}.", stacklevel=5)


def _unknown_options(url: str, options: Mapping[str, Any]) -> set[str]:
    family = family_of(url)
    if family not in _LENIENT_FAMILIES:
        return set()
    known = set(_FSSPEC_OWN)
    for base in filesystem_class(url).__mro__:
        known.update(inspect.signature(base.__init__).parameters)
    if family == "azure":  # adlfs hands the rest to Azure's default credential, whose options begin or end like these
        known.update(name for name in options if name.startswith("exclude_") or name.endswith(("_id", "authority")))
    return options.keys() - known
