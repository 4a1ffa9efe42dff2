"""Records a job's workers, and which of them are alive. This module reads no clock."""

from itertools import count

from shardwalk.formats.job import WorkerRecord, WorkerStats

HEARTBEAT_SECONDS = 0.5
SILENCE_SECONDS = 15.0
# Speeds from less arithmetic than this are mostly noise.
_SETTLED_SECONDS = 1.0
_LOSS_SAMPLES = 2000


class WorkerRegistry:
    """The workers, by the random name that each process gives itself, and their statistics."""

    def __init__(self) -> None:
        self.records: dict[str, WorkerRecord] = {}
        """Every process that has ever worked on the job has a record."""
        self.last_heard: dict[str, float] = {}
        """Only live workers have an entry here."""
        self.heartbeats = 0
        self.loss: float | None = None
        self._loss_mark = (0.0, 0)

    @property
    def alive(self) -> list[WorkerRecord]:
        return [self.records[worker] for worker in self.names_alive()]

    def names_alive(self) -> list[str]:
        return sorted(self.last_heard, key=lambda worker: self.records[worker].worker_id)

    @property
    def pairs(self) -> int:
        return sum(record.tally.pairs for record in self.records.values())

    @property
    def speeds(self) -> list[float]:
        every = [record.tally for record in self.alive]
        settled = [t for t in every if t.pairs and t.arithmetic_seconds > _SETTLED_SECONDS]
        return [stats.pairs / stats.arithmetic_seconds for stats in settled]

    def with_id(self, worker_id: int) -> list[str]:
        return [worker for worker in self.last_heard if self.records[worker].worker_id == worker_id]

    def admit(self, worker: str, worker_id: int | None, host: str, threads: int, now: float) -> int:
        if worker not in self.last_heard:
            if worker_id is None:
                worker_id = next(number for number in count() if not self.with_id(number))
            stats = self.records[worker].tally if worker in self.records else WorkerStats()
            self.records[worker] = WorkerRecord(worker_id, host, threads, stats)
        self.last_heard[worker] = now
        return self.records[worker].worker_id

    def hear(self, worker: str, stats: WorkerStats, now: float) -> None:
        self.last_heard[worker] = now
        self.heartbeats += 1
        if stats.pairs >= self.records[worker].tally.pairs:
            self.records[worker].tally = stats
        # The loss is that of the latest samples, not of the whole run.
        loss_sum = sum(record.tally.loss_sum for record in self.records.values())
        samples = sum(record.tally.loss_count for record in self.records.values())
        fresh = samples - self._loss_mark[1]
        if fresh >= _LOSS_SAMPLES or (fresh > 0 and self._loss_mark[1] == 0):
            self.loss = (loss_sum - self._loss_mark[0]) / fresh
            self._loss_mark = (loss_sum, samples)

    def silent(self, now: float) -> list[str]:
        return [
            worker for worker, heard in self.last_heard.items() if now - heard > SILENCE_SECONDS
        ]
