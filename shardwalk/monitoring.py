"""Publishes metrics for other programs: TensorBoard's event files, and a Prometheus endpoint."""

import contextlib
import errno
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardwalk.cluster.address import Address
from shardwalk.config.settings import Config
from shardwalk.errors import JobError, UserError
from shardwalk.events import log
from shardwalk.paths import missing_extra

Metrics = Callable[[], dict[str, float]]
"""Returns the current values. A name that ends in `_total` is a counter."""
_PORTS_TRIED = 256


class _Charts(logging.Handler):
    """Writes the measurements that log records carry to an event file."""

    def __init__(self, writer: Any) -> None:
        super().__init__()
        self._writer = writer

    def emit(self, record: logging.LogRecord) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        metrics = dict(getattr(record, "measures", None) or {})
        step = int(metrics.pop("step", 0))
        # A full disk must not end the job.
        with contextlib.suppress(OSError):
            for name, value in metrics.items():
                self._writer.write_event(
                    Event(wall_time=record.created, step=step, summary=scalar(name, value))
                )
                self._writer.flush()


def chart_in_tensorboard(folder: Path) -> None:
    """Write this run's curves to a subfolder of their own, so that runs stay apart."""
    try:
        from tensorboardX.event_file_writer import EventsWriter
    except ImportError:
        raise missing_extra("tensorboard", "monitoring", "tensorboardX") from None
    folder /= time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    folder.mkdir(parents=True, exist_ok=True)
    log.addHandler(_Charts(EventsWriter(str(folder / "events"))))


@contextlib.contextmanager
def serving_metrics(config: Config, role: str, number: int, metrics: Metrics) -> Iterator[None]:
    if config.metrics is None:
        yield
        return
    try:
        import prometheus_client as prometheus
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
    except ImportError:
        raise missing_extra("metrics", "monitoring", "prometheus-client") from None
    labels = {"task": config.task_name, "role": role, "id": str(number)}

    class Collector:
        def collect(self) -> Iterator[Any]:
            for name, value in metrics().items():
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(f"shardwalk_{name}", name.replace("_", " "), labels=list(labels))
                family.add_metric(list(labels.values()), value)
                yield family

    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    registry.register(Collector())
    address = Address.parse("127.0.0.1:" * config.metrics.isdecimal() + config.metrics, "metrics")
    assert address.port is not None
    for port in range(address.port, min(address.port + _PORTS_TRIED, 1 << 16)):
        try:
            server, _ = prometheus.start_http_server(port, address.host, registry)
            break
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                cause = f"cannot listen on {address}: {error.strerror}"
                raise UserError("metrics", cause, "Use 0.0.0.0, or the port alone.") from None
    else:
        raise JobError("metrics", f"no port from {address} is free", "Choose another.")
    log.info("Metrics are at http://%s/metrics", Address(address.host, port))
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
