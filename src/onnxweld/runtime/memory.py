"""Determines how much memory this process may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the memory limit of this process's container if that is lower."""
    limits = [int(psutil.virtual_memory().total)]
    for limit_file in _list_cgroup_limit_files():
        with suppress(OSError, ValueError):  # an unlimited cgroup has no such file, or the value "max"
            limits.append(int(limit_file.read_bytes()))
    return min(limits)


def _list_cgroup_limit_files() -> Iterator[Path]:
    """Yield the paths of the memory limits of this process's cgroups and their ancestors, for cgroup v1 and v2.

    A container may mount its cgroup as the root, in which case only the last path exists.
    """
    try:
        memberships = _CGROUP_MEMBERSHIP_FILE.read_text(errors="surrogateescape").splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, cgroup = membership.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            filename = "memory.limit_in_bytes" if controllers else "memory.max"
            path = PurePosixPath(cgroup.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / ancestor / filename for ancestor in (path, *path.parents))
