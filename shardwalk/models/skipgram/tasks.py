"""Cuts a bucket's pairs into tasks, and keeps a worker's threads on different rows.

Hogwild threads that write the same cache lines can be slower together than one alone.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardwalk.parallel import Pool

# A thread looks this far ahead for a task whose slices are free.
_LOOK_AHEAD = 32


@dataclass(frozen=True)
class Task:
    """The pairs from one slice of the inputs to some of the outputs, in a share of the walks."""

    begin: float
    end: float
    input_slice: int
    output_slices: list[int]


def cut_bucket(slices: int, pairs: float, task_pairs: float) -> list[Task]:
    """Return tasks of about `task_pairs`, in an order that comes back to every slice often."""
    rounds = max(1, round(pairs / slices**2 / task_pairs))
    # Where two slices have few pairs, the inputs stay in cache for several slices of outputs.
    held = max(1, min(slices, int(task_pairs * slices**2 / max(1, pairs))))
    apart = held if held < slices else 1
    return [
        Task(
            number / rounds,
            (number + 1) / rounds,
            source,
            [(source * apart + step) % slices for step in range(turn, min(turn + held, slices))],
        )
        for number in range(rounds)
        for turn in range(0, slices, held)
        for source in range(slices)
    ]


def run_apart(tasks: Sequence[Task], work: Callable[[int], None], pool: Pool) -> None:
    """Call `work` with each task's number. A thread takes the first whose slices are free."""
    waiting, lock = deque(range(len(tasks))), threading.Lock()
    running: dict[int, Task] = {}

    def take(thread: int) -> int | None:
        with lock:
            running.pop(thread, None)
            if not waiting:
                return None
            inputs = {task.input_slice for task in running.values()}
            outputs = {task.output_slices[0] for task in running.values()}
            free = (
                number
                for number in itertools.islice(waiting, _LOOK_AHEAD)
                if tasks[number].input_slice not in inputs
                and tasks[number].output_slices[0] not in outputs
            )
            waiting.remove(number := next(free, waiting[0]))
            running[thread] = tasks[number]
            return number

    def stop() -> None:
        with lock:
            waiting.clear()

    def drain(thread: int) -> None:
        try:
            while (number := take(thread)) is not None:
                work(number)
        finally:
            stop()

    try:
        pool.each(drain, range(min(pool.threads, len(tasks))))
    finally:
        stop()
