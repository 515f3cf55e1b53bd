"""The limits that Linux's control groups, and so a container, put on this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def cpu_quota() -> int | None:
    """In whole processors, rounded down: threads that wait for each other lose much when one is throttled."""
    shares = [*_values("", "cpu.max"), *_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((max(quota // period, 1) for quota, period in shares if quota > 0), default=None)


def memory_quota() -> int | None:
    """In bytes."""
    limits = [*_values("", "memory.max"), *_values("memory", "memory.limit_in_bytes")]
    return min((limit for (limit,) in limits), default=None)


def _values(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files of the process's group, and of each group above it. Version 2 has no `controller`."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # no such group in this container's view, or `max`
                    texts = ((_GROUPS / controller / group / name).read_text() for name in names)
                    yield [int(word) for text in texts for word in text.split()]
