from types import SimpleNamespace

import psutil
import pytest

from onnxweld.runtime import memory
from onnxweld.runtime.session import fits_in_memory

PHYSICAL_MEMORY = 64_000
V1_UNLIMITED = 9223372036854771712


@pytest.mark.parametrize(
    ("memberships", "limit_files", "expected_limit"),
    [
        pytest.param(None, {}, PHYSICAL_MEMORY, id="windows-or-macos"),
        pytest.param("0::/", {"memory.max": 1000}, 1000, id="v2-container"),
        pytest.param("0::/", {"memory.max": "max"}, PHYSICAL_MEMORY, id="v2-unlimited"),
        pytest.param("0::/pod/job", {"pod/memory.max": 2000, "pod/job/memory.max": 3000}, 2000, id="v2-ancestor"),
        pytest.param("0::/job", {"other/memory.max": 1000}, PHYSICAL_MEMORY, id="v2-sibling"),
        pytest.param("5:cpu:/\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 4000}, 4000, id="v1-host"),
        pytest.param("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 5000}, 5000, id="v1-container"),
        pytest.param("4:memory:/", {"memory/memory.limit_in_bytes": V1_UNLIMITED}, PHYSICAL_MEMORY, id="v1-unlimited"),
    ],
)
def test_fits_in_memory_uses_lowest_limit(memberships, limit_files, expected_limit, tmp_path, monkeypatch):
    if memberships:
        (tmp_path / "cgroup").write_text(f"{memberships}\n")
    for name, limit in limit_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=PHYSICAL_MEMORY))
    assert memory.get_memory_limit() == expected_limit
    assert fits_in_memory(expected_limit // 4)
    assert not fits_in_memory(expected_limit // 2)
