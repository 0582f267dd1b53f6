"""The metrics that every run computes: each `Metric` that the package's `__init__.pyi` lists."""

from flowsiege import metrics
from flowsiege.metrics.base import Metric

_EXPORTS = (getattr(metrics, name) for name in dir(metrics) if name != "METRICS")
METRICS = {metric.name: metric for metric in _EXPORTS if isinstance(metric, Metric)}
