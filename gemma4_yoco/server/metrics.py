"""What `/metrics` reports, in Prometheus's format."""

from collections.abc import Iterator
from contextlib import contextmanager

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gemma4_yoco.engine.async_engine import AsyncEngine
from gemma4_yoco.server.errors import as_api_error

_PREFIX = "gemma4_yoco_"
_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2, 3, 5, 7)]
_GAUGES = {"running": "Sequences in the batch.", "waiting": "Sequences waiting for the batch."}
_GROUP_GAUGES = {"pages": "Pages in the pool.", "free_pages": "Pages that no sequence holds."}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that the prefix cache had.",
    "generated_tokens": "Tokens generated.",
    "skipped_rows": "Tokens for which fast prefill skipped the cross-decoder.",
    "preemptions": "Times that a sequence gave up its pages to another.",
    "drafted": "Draft tokens proposed.",
    "accepted": "Draft tokens accepted.",
}
_TRANSFERS = {
    "kv_held": "Transfers whose pages wait to be pulled.",
    "kv_expired_total": "Transfers whose pages were freed because their time had passed.",
    "kv_sent_bytes_total": "Bytes of pages offered to decode workers.",
    "kv_pulls_total": "Pulls of a prompt's pages, failed ones included.",
    "kv_failed_pulls_total": "Pulls that failed, timed out or were damaged, and were recomputed.",
    "kv_pulled_tokens_total": "Tokens that pulls saved computing.",
    "kv_pulled_bytes_total": "Bytes of the pulls that succeeded.",
    "kv_pull_seconds_total": "Time of the pulls that succeeded.",
}


class Metrics:
    def __init__(self, engine: AsyncEngine) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        registry.register(_EngineCollector(engine))
        prometheus.ProcessCollector(registry=registry)

        def histogram(name: str, about: str) -> prometheus.Histogram:
            buckets = [round(edge, 3) for edge in _SECONDS]
            return prometheus.Histogram(_PREFIX + name, about, buckets=buckets, registry=registry)

        self.first_token = histogram("first_token_seconds", "From arrival to a first token.")
        self.per_token = histogram("per_token_seconds", "A choice's mean time for later tokens.")
        self.latency = histogram("request_seconds", "From arrival to a request's last token.")
        self.held = prometheus.Gauge(
            f"{_PREFIX}held", "Sequences that count towards the queue's limit.", registry=registry
        )
        self._requests = prometheus.Counter(
            f"{_PREFIX}requests", "Requests for completions.", ["status"], registry=registry
        )

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Counts a request by how it ends, which for a stream may differ from its header."""
        try:
            yield
        except BaseException as error:
            self._requests.labels(as_api_error(error).status).inc()
            raise
        self._requests.labels(200).inc()


class _EngineCollector(Collector):
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for name, about in _GAUGES.items():
            yield GaugeMetricFamily(_PREFIX + name, about, getattr(stats, name))
        about = "1 while programs still compile in the background."
        yield GaugeMetricFamily(f"{_PREFIX}compiling", about, stats.compiling)
        for name, about in _GROUP_GAUGES.items():
            family = GaugeMetricFamily(_PREFIX + name, about, labels=["group"])
            for group, pages in getattr(stats, name).items():
                family.add_metric([group], pages)
            yield family
        for name, about in _COUNTERS.items():
            yield CounterMetricFamily(_PREFIX + name, about, getattr(stats, name))
        for name, value in stats.transfers.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield kind(_PREFIX + name, _TRANSFERS[name], value)

        # Under vLLM's names too, which routers read.
        for name, about in _GAUGES.items():
            yield GaugeMetricFamily(f"vllm:num_requests_{name}", about, getattr(stats, name))
        used = max(1 - stats.free_pages[group] / pages for group, pages in stats.pages.items())
        yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "Of the fullest pool; 1 is all.", used)
