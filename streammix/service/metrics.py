"""The server's figures, for Prometheus, summed over its workers."""

import mmap
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from streammix.errors import ConfigError

_NOT_SUMMED = ("process_start_time_seconds", "process_max_fds")
_BYTES, _BATCHES, _FIRST_SOURCE = range(3)  # the columns of `SentCounters`


class SentCounters:
    """What was sent, in memory that the workers share. Each stream slot has its own row, so none needs a lock."""

    def __init__(self, sources: Sequence[str], slots: int) -> None:
        self._source_columns = {name: _FIRST_SOURCE + number for number, name in enumerate(sources)}
        width = _FIRST_SOURCE + len(sources)
        shared = mmap.mmap(-1, 8 * slots * width)
        self._table = np.frombuffer(shared, np.int64).reshape(slots, width)

    def add(self, slot: int, size: int, counts: dict[str, int] | None) -> None:
        """`counts` is None for bytes that are no batch."""
        row = self._table[slot].data
        row[_BYTES] += size
        if counts is None:
            return
        row[_BATCHES] += 1
        for name, count in counts.items():
            row[self._source_columns[name]] += count

    def totals(self) -> tuple[int, int, dict[str, int]]:
        """The bytes, the batches, and each source's samples."""
        sums = self._table.sum(0).tolist()
        samples = {name: sums[column] for name, column in self._source_columns.items()}
        return sums[_BYTES], sums[_BATCHES], samples


class Metrics:
    def __init__(self, sent: SentCounters) -> None:
        try:
            import prometheus_client
        except ImportError:
            raise ConfigError("The service needs prometheus-client. Run: pip install 'streammix[serve]'") from None
        self._sent = sent
        self._registry = prometheus_client.CollectorRegistry()
        self.failed = prometheus_client.Counter(
            "streammix_failed_streams",
            "Streams that ended in an error of the data, a stage or the storage.",
            registry=self._registry,
        )
        self.refused = prometheus_client.Counter(
            "streammix_refused_requests", "Requests that were refused.", ["status"], registry=self._registry
        )

    def render(self, streams: int, reserved: int, worker_pids: Sequence[int]) -> bytes:
        from prometheus_client import generate_latest
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        size, batches, samples = self._sent.totals()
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
            *_process_figures(worker_pids),
        ]
        return generate_latest(_MetricList(families))


class _MetricList(list[Any]):
    """A list of metrics, with the method that `generate_latest` calls."""

    def collect(self) -> list[Any]:
        return self


def _process_figures(worker_pids: Sequence[int]) -> Iterator[Any]:
    """The usual `process_` metrics of this process, with those of its workers added."""
    from prometheus_client import ProcessCollector

    times = os.times()  # of the workers that were replaced, so that the counter never falls
    sums = {"process_cpu_seconds": times.children_user + times.children_system}
    for pid in worker_pids:
        for family in ProcessCollector(pid=partial(int, pid), registry=None).collect():
            sums[family.name] = sums.get(family.name, 0) + family.samples[0].value
    for family in ProcessCollector(registry=None).collect():
        if family.name not in _NOT_SUMMED:
            of_workers = sums.get(family.name, 0)
            family.samples = [sample._replace(value=sample.value + of_workers) for sample in family.samples]
        yield family
