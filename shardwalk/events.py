"""Sends log lines and progress to the console and to log files.

The stream is a standard logger. A record with a `progress` attribute redraws a bar on a terminal,
and anywhere else becomes a plain line now and then. A debug record goes only to the log files.
"""

import contextlib
import json
import logging
import logging.handlers
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

from shardwalk.redaction import without_secrets
from shardwalk.units import duration_text

log = logging.getLogger("shardwalk")

JSON_VARIABLE = "SHARDWALK_JSON_LOGS"
_LOG_FILE_BYTES = 5 << 20


@dataclass(frozen=True)
class Stage:
    """How far an activity has come."""

    activity: str
    share: float
    figures: str
    seconds: float
    ended: bool

    def __str__(self) -> str:
        return f"{self.activity}: {self.share:.0%} {self.figures}".rstrip()


@dataclass(frozen=True)
class Event:
    """A record as a child process hands it to its supervisor, in one line of JSON."""

    level: int
    text: str
    progress: Stage | None = None
    measures: dict[str, float] | None = None
    """Figures for a chart, with its x as `step`. They are not shown as text."""

    @staticmethod
    def decode(line: bytes) -> "Event":
        """Reads one line of a child's output. A line that is not an event is kept as text."""
        import msgspec

        try:
            return msgspec.json.decode(line, type=Event)
        except (msgspec.DecodeError, UnicodeError):
            return Event(logging.INFO, line.decode(errors="replace").rstrip())

    def emit(self, stream: logging.Logger = log) -> None:
        stream.log(
            self.level,
            "%s",
            without_secrets(self.text),
            extra={"progress": self.progress, "measures": self.measures},
        )


def measure(step: int, **figures: float) -> None:
    Event(logging.INFO, "measures", measures={"step": step, **figures}).emit()


@contextlib.contextmanager
def in_log_files_only() -> Iterator[None]:
    """Keeps a minor step's lines off the console, except for its warnings."""

    def lower(record: logging.LogRecord) -> bool:
        if record.levelno == logging.INFO:
            record.levelno, record.levelname = logging.DEBUG, "DEBUG"
        return True

    log.addFilter(lower)
    try:
        yield
    finally:
        log.removeFilter(lower)


class Progress:
    """Reports a long activity."""

    def __init__(self, activity: str, share: float = 0.0) -> None:
        self._started = time.monotonic()
        self._gains: list[tuple[float, float]] = []
        """The time and the share of the first gain, and of the latest."""
        self.detail = ""
        self.stage = Stage(activity, share, "", 0.0, ended=False)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def update(self, share: float, detail: str) -> None:
        self.detail, now = detail, self.seconds
        if share < self.stage.share:
            # The job went back to a checkpoint.
            self._gains = []
        elif share > self.stage.share:
            self._gains[1:] = [(now, share)]
        left = self._seconds_left(now)
        self._report(share, "" if left is None else f"{duration_text(left)} left", ended=False)

    def _seconds_left(self, now: float) -> float | None:
        """Go by the pace since the first gain, because what comes before that is not repeated."""
        if len(self._gains) < 2:
            return None
        (began, first), (last, share) = self._gains
        left = (1 - share) * (last - began) / (share - first) - (now - last)
        return left if left > 0 else None

    def end(self) -> None:
        self._report(1.0, duration_text(self.seconds), ended=True)

    def _report(self, share: float, timing: str, ended: bool) -> None:
        figures = ", ".join(filter(None, [self.detail, timing]))
        self.stage = Stage(self.stage.activity, min(share, 1.0), figures, self.seconds, ended)
        Event(logging.INFO, str(self.stage), self.stage).emit()


class _Thinned(logging.Filter):
    """Lets a progress line through every few seconds at first, and later once a minute."""

    def __init__(self) -> None:
        super().__init__()
        self._last_line = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        progress: Stage | None = getattr(record, "progress", None)
        if progress is None or progress.ended:
            return True
        now = time.monotonic()
        # The last line says 100%, however long the work that is left after it takes.
        if round(progress.share, 2) == 1:
            return False
        if min(now - self._last_line, progress.seconds) < min(2 + progress.seconds / 5, 60):
            return False
        self._last_line = now
        return True


def _hide_secrets(record: logging.LogRecord) -> bool:
    """Runs on the logger itself, so that a host program's handlers get no secret either."""
    record.msg, record.args = without_secrets(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = without_secrets(logging.Formatter().formatException(record.exc_info))
        record.exc_info = None
    return True


log.addFilter(_hide_secrets)


class _QuietFailures(logging.Handler):
    """A handler that loses a line that it cannot write."""

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk loses log lines, and must not add a traceback for each."""


class _Console(_QuietFailures, logging.StreamHandler[TextIO]):
    """Writes lines to standard error."""


class _LogFile(_QuietFailures, logging.handlers.RotatingFileHandler):
    """Writes lines to a file that rolls over."""


class _Lines(logging.Formatter):
    """Formats a record as text, with its level if it is a warning or an error."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return super().formatMessage(record) + label + record.message


class _Json(logging.Formatter):
    """Formats a record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        progress, measures = (getattr(record, name, None) for name in ("progress", "measures"))
        event = asdict(Event(record.levelno, super().format(record), progress, measures))
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        known = {name: value for name, value in event.items() if value is not None}
        return json.dumps({"time": when, "severity": record.levelname.lower(), **known})


def _is_words(record: logging.LogRecord) -> bool:
    return getattr(record, "measures", None) is None


def _formatted(handler: logging.Handler, prefix: str) -> logging.Handler:
    if os.environ.get(JSON_VARIABLE):
        handler.setFormatter(_Json())
    else:
        handler.setFormatter(_Lines(prefix))
        handler.addFilter(_is_words)
    return handler


class _Terminal(logging.Handler):
    """Writes lines to a terminal, and draws progress as a bar."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        progress: Stage | None = getattr(record, "progress", None)
        if progress is not None and not progress.ended:
            if self._bar is None:
                layout = "{desc}: {percentage:3.0f}%|{bar:20}| {unit}"
                # Some terminals give their size as 0, and tqdm would then draw nothing.
                width = os.get_terminal_size(sys.stderr.fileno()).columns or 100
                self._bar = tqdm(
                    desc=progress.activity,
                    total=1.0,
                    bar_format=layout,
                    leave=False,
                    ncols=width,
                    nrows=20,
                )
            self._bar.unit = progress.figures
            self._bar.update(progress.share - self._bar.n)
            return
        if self._bar is not None and (progress is not None or record.levelno >= logging.ERROR):
            self._bar.close()
            self._bar = None
        tqdm.write(self.format(record), file=sys.stderr)


def show_on_console(supervised: bool) -> logging.Handler:
    """Shows the log on standard error, in place of any console handler added earlier."""
    handler: logging.Handler = _Console()
    if supervised:
        handler.setFormatter(_Json())
    elif sys.stderr.isatty() and not os.environ.get(JSON_VARIABLE):
        handler = _formatted(_Terminal(), "%(message).0s")
    else:
        _formatted(handler, "%(message).0s").addFilter(_Thinned())
    log.handlers = [other for other in log.handlers if other.name != "console"]
    handler.name = "console"
    handler.setLevel(logging.DEBUG if supervised else logging.INFO)
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    return handler


def keep_in_file(path: Path, stream: logging.Logger = log) -> None:
    """Also writes the stream to a file, which rolls over so that it stays small."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = _LogFile(path, maxBytes=_LOG_FILE_BYTES, backupCount=1, encoding="utf-8")
    except OSError as error:
        log.warning("no log file at %s: %s. Set log_dir to keep one.", path, error.strerror)
        return
    handler.addFilter(_Thinned())
    stream.addHandler(_formatted(handler, "%(asctime)s "))
