"""Figures for other programs: TensorBoard's event files, and Prometheus's metrics."""

import contextlib
import errno
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardwalk.cluster.ip_list import Address
from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.paths import missing_extra

Figures = Callable[[], dict[str, float]]
"""A name that ends in `_total` is a counter's."""
_PORTS_TRIED = 256


class _Charts(logging.Handler):
    def __init__(self, writer: Any) -> None:
        super().__init__()
        self._writer = writer

    def emit(self, record: logging.LogRecord) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        figures = dict(getattr(record, "measures", None) or {})
        step = int(figures.pop("step", 0))
        # A full disk must not end the job.
        with contextlib.suppress(OSError):
            for name, value in figures.items():
                self._writer.write_event(
                    Event(wall_time=record.created, step=step, summary=scalar(name, value))
                )
                self._writer.flush()


def chart_in_tensorboard(folder: Path) -> None:
    """Each run gets a folder of its own, so that its curves stay apart."""
    try:
        from tensorboardX.event_file_writer import EventsWriter
    except ImportError:
        raise missing_extra("tensorboard", "monitoring", "tensorboardX") from None
    folder /= time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    folder.mkdir(parents=True, exist_ok=True)
    log.addHandler(_Charts(EventsWriter(str(folder / "events"))))


@contextlib.contextmanager
def serving_metrics(config: Config, role: str, number: int, figures: Figures) -> Iterator[None]:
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
            for name, value in figures().items():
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
        raise UserError("metrics", f"no port from {address} is free", "Choose another.")
    log.info("Metrics are at http://%s/metrics", Address(address.host, port))
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
