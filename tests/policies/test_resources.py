import os

import pytest

from interceptors._policies.shed import Ceiling
from interceptors._resources import Resources

MB = 1 << 20


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def unified(seconds):
    return {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000",
        "sys/fs/cgroup/pod/cpu.stat": f"usage_usec {seconds * 10**6}\nuser_usec 1",
        "sys/fs/cgroup/pod/memory.max": 100 * MB,
        "sys/fs/cgroup/pod/memory.current": 90 * MB,
        "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {30 * MB}",
    }


def legacy(seconds):
    return {
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        "sys/fs/cgroup/cpuacct/cpuacct.usage": seconds * 10**9,
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 90 * MB,
        "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {30 * MB}",
    }


@pytest.mark.parametrize("layout", [unified, legacy])
def test_use_is_a_share_of_the_containers_limits(tmp_path, layout):
    resources = Resources(tmp_path)
    write(tmp_path, layout(7))
    assert resources.cpu(100) == 0
    write(tmp_path, layout(11))
    assert (resources.cpu(110), resources.memory()) == pytest.approx((0.8, 0.6))


def test_with_no_limit_memory_is_a_share_of_the_machine(tmp_path):
    pages = os.sysconf("SC_PHYS_PAGES")
    write(tmp_path, {"proc/self/statm": f"1 {pages // 4} 3", "sys/fs/cgroup/memory.max": 1 << 62})
    assert Resources(tmp_path).memory() == pytest.approx(0.25, abs=0.001)


def test_a_ceiling_refuses_low_first_and_critical_never():
    ceiling = Ceiling(0.8, lambda: 0.6)

    def after(reading, times):
        for _ in range(times):
            ceiling.observe(reading)
        return [priority for priority in range(4) if ceiling.refuses(priority)]

    assert after(0, 0) == after(0.8, 50) == after(0.9, 2) == []
    assert (after(0.9, 1), after(0.9, 4), after(0.9, 100)) == ([3], [2, 3], [1, 2, 3])
    assert (after(0.5, 3), after(0.5, 1), after(0.5, 16)) == ([1, 2, 3], [2, 3], [])
