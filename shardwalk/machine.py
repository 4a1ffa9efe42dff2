"""Finds the cores and the memory that this process may use, and measures what it has used."""

import math
import os
import resource
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from shardwalk import _native
from shardwalk.errors import UserError, nearest_hint

_KERNELS_VARIABLE = "SHARDWALK_KERNELS"
_CGROUPS, _OUR_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_last_trim = -math.inf


class Usage(msgspec.Struct, frozen=True):
    """A process's totals since it started."""

    cpu_seconds: float = 0.0
    peak_bytes: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0

    @property
    def figures(self) -> dict[str, float]:
        return {
            "peak_memory_bytes": self.peak_bytes,
            "sent_bytes_total": self.sent_bytes,
            "received_bytes_total": self.received_bytes,
        }

    def since(self, earlier: "Usage") -> "Usage":
        if self.cpu_seconds < earlier.cpu_seconds:
            # The process has restarted.
            return self
        return Usage(
            self.cpu_seconds - earlier.cpu_seconds,
            self.peak_bytes,
            self.sent_bytes - earlier.sent_bytes,
            self.received_bytes - earlier.received_bytes,
        )


def share_one_heap() -> None:
    """Limits malloc to one arena. It lasts for the process's life, so only our programs call it.

    By default glibc gives each thread an arena, and each keeps the large buffers that it has freed.
    Peak memory would then depend on the cores, and on which thread happened to take which call.
    """
    if "MALLOC_ARENA_MAX" not in os.environ:
        _native.share_one_heap()


def reuse_freed_memory(trim_seconds: float = 20) -> None:
    """Has malloc keep freed pages for the next large buffer, because new pages are slow to get.

    Call it before each piece of work. Small allocations cut the freed space into holes that no
    such buffer fits, so a call returns all free pages to the system once in `trim_seconds`.
    """
    global _last_trim
    if (now := time.monotonic()) - _last_trim >= trim_seconds:
        _last_trim = now
        _native.keep_freed_memory()
        _native.return_freed_memory()


def _cgroup_values(controller: str, name: str) -> Iterator[list[str]]:
    """Yields a file's words in our cgroup and each ancestor. For cgroup v2, `controller` is ""."""
    for line in _OUR_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            ours = Path(path.lstrip("/"))
            for folder in (ours, *ours.parents):
                file = _CGROUPS / controller / folder / name
                if file.exists():
                    yield file.read_text().split()


def allowed_cores() -> int:
    """Returns the cores that the CPU affinity and the cgroup's quota allow."""
    version_1 = zip(
        _cgroup_values("cpu", "cpu.cfs_quota_us"),
        _cgroup_values("cpu", "cpu.cfs_period_us"),
        strict=True,
    )
    quotas = [*_cgroup_values("", "cpu.max"), *(quota + period for quota, period in version_1)]
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min([len(os.sched_getaffinity(0)), *limits])


def allowed_memory(shared: bool = False) -> int:
    """Returns this process's limit in bytes, or with `shared` that of it and its children."""
    values = [*_cgroup_values("", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # Batch schedulers and `ulimit` set a job's memory through these limits.
    kinds = () if shared else (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_RSS)
    limits = {resource.getrlimit(kind)[0] for kind in kinds} - {resource.RLIM_INFINITY}
    return min([physical, *limits, *(int(limit) for (limit,) in values if limit.isdigit())])


def is_held_in_memory(folder: Path) -> bool:
    """Whether the folder is on a tmpfs, as /tmp often is, so that its files use memory."""
    device = folder.stat().st_dev
    numbers = f" {os.major(device)}:{os.minor(device)} ".encode()
    mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return any(numbers in mount and b" - tmpfs " in mount for mount in mounts)


def memory_status(field: str) -> int:
    """Returns a size from /proc/self/status, such as VmHWM or RssAnon, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


def usage(sent_bytes: int = 0, received_bytes: int = 0) -> Usage:
    return Usage(time.process_time(), memory_status("VmHWM"), sent_bytes, received_bytes)


def instruction_set() -> str:
    """Names the fastest kernels that this CPU can run, unless the environment chooses others."""
    usable = _native.instruction_sets()
    name = os.environ.get(_KERNELS_VARIABLE, usable[-1])
    if name not in usable:
        raise UserError(
            _KERNELS_VARIABLE, f"this CPU cannot run {name}", nearest_hint(name, usable)
        )
    return name
