"""The service's metrics, for the /metrics of a server that has no registry of its own."""

from collections.abc import Callable, Iterable

import prometheus_client
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.parser import text_string_to_metric_families

from ait_diffusion.handlers import metrics


class Prometheus:
    def __init__(self) -> None:
        self.relayed: Callable[[], str] = str  # the metrics of another server, to be merged with these
        self._families = {
            metric: getattr(prometheus_client, metric.kind.title())(
                metric.name,
                metric.description,
                ["model", metric.label],
                registry=None,
                **({"buckets": metrics.BUCKETS} if metric.kind == "histogram" else {}),
            )
            for metric in metrics.METRICS
        }

    def recorder(self, model: str) -> metrics.Record:
        def record(metric: metrics.Metric, label: str, value: float) -> None:
            getattr(self._families[metric].labels(model, label), metrics.METHODS[metric.kind])(value)

        return record

    def collect(self) -> Iterable[Family]:
        merged = {family.name: family for own in self._families.values() for family in own.collect()}
        for family in text_string_to_metric_families(self.relayed()):
            if merged.setdefault(family.name, family) is not family:
                merged[family.name].samples += family.samples
        return merged.values()

    def scrape(self) -> bytes:
        return prometheus_client.generate_latest(self)
