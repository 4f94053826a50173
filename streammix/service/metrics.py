"""The server's figures, for Prometheus, summed over its workers."""

import mmap
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from streammix.errors import ConfigError

_NOT_SUMMED = ("process_start_time_seconds", "process_max_fds")


class Counts:
    """What was sent, in memory that the workers share. Each open stream has a place, so none needs a lock."""

    def __init__(self, sources: Sequence[str], places: int) -> None:
        self._columns = {name: 2 + number for number, name in enumerate(sources)}
        self._table = np.frombuffer(mmap.mmap(-1, 8 * places * (2 + len(sources))), np.int64).reshape(places, -1)

    def add(self, place: int, size: int, samples: dict[str, int] | None) -> None:
        row = self._table[place].data
        row[0] += size
        row[1] += samples is not None
        for name, count in (samples or {}).items():
            row[self._columns[name]] += count

    def totals(self) -> tuple[int, int, dict[str, int]]:
        """The bytes, the batches, and each source's samples."""
        sums = self._table.sum(0).tolist()
        return sums[0], sums[1], {name: sums[column] for name, column in self._columns.items()}


class Metrics:
    def __init__(self, counts: Counts) -> None:
        try:
            import prometheus_client
        except ImportError:
            raise ConfigError("The service needs prometheus-client. Run: pip install 'streammix[serve]'") from None
        self._counts, self._registry = counts, prometheus_client.CollectorRegistry()
        self.failed = prometheus_client.Counter(
            "streammix_failed_streams",
            "Streams that ended in an error of the data, a stage or the storage.",
            registry=self._registry,
        )
        self.refused = prometheus_client.Counter(
            "streammix_refused_requests", "Requests that were refused.", ["status"], registry=self._registry
        )

    def render(self, streams: int, reserved: int, workers: Sequence[int]) -> bytes:
        """`workers` are process ids."""
        from prometheus_client import generate_latest
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        size, batches, samples = self._counts.totals()
        by_source = CounterMetricFamily("streammix_samples", "Samples sent.", labels=["source"])
        for name, count in samples.items():
            by_source.add_metric([name], count)
        families = [
            GaugeMetricFamily("streammix_open_streams", "Streams that are open.", streams),
            GaugeMetricFamily("streammix_reserved_bytes", "Buffer memory that the open streams may use.", reserved),
            CounterMetricFamily("streammix_batches", "Batches sent.", batches),
            CounterMetricFamily("streammix_sent_bytes", "Bytes sent.", size),
            by_source,
            *self._registry.collect(),
            *_process_figures(workers),
        ]
        return generate_latest(_Listed(families))


class _Listed(list[Any]):
    def collect(self) -> list[Any]:
        return self


def _process_figures(workers: Sequence[int]) -> Iterator[Any]:
    from prometheus_client import ProcessCollector

    times = os.times()  # of the workers that were replaced, so that the counter never falls
    sums = {"process_cpu_seconds": times.children_user + times.children_system}
    for pid in workers:
        for family in ProcessCollector(pid=partial(int, pid), registry=None).collect():
            sums[family.name] = sums.get(family.name, 0) + family.samples[0].value
    for family in ProcessCollector(registry=None).collect():
        if family.name not in _NOT_SUMMED:
            family.samples = [one._replace(value=one.value + sums.get(family.name, 0)) for one in family.samples]
        yield family
