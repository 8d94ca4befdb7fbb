import os

import pytest

from interceptors._policies.shed.ceiling import Ceiling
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


def unified_group(path, limit, used):
    """A group with a limit on memory in MB and on CPU in hundredths of a core, and its use of both."""
    files = {
        "memory.max": limit * MB if limit else "max",
        "memory.current": used * MB,
        "cpu.max": f"{limit * 1000 if limit else 'max'} 100000",
        "cpu.stat": f"usage_usec {used * 10**6}",
    }
    own = {"proc/self/cgroup": "0::/my pod/app"}
    return own | {f"sys/fs/cgroup/{path}/{name}": text for name, text in files.items()}


def legacy_group(path, limit, used):
    return {
        "proc/self/cgroup": "5:pids:/other\n4:memory:/my pod/app\n2:cpu,cpuacct:/my pod/app\n0::/",
        f"sys/fs/cgroup/memory/{path}/memory.limit_in_bytes": limit * MB if limit else 2**63 - 4096,
        f"sys/fs/cgroup/memory/{path}/memory.usage_in_bytes": used * MB,
        f"sys/fs/cgroup/cpu/{path}/cpu.cfs_quota_us": limit * 1000 if limit else -1,
        f"sys/fs/cgroup/cpu/{path}/cpu.cfs_period_us": 100000,
        f"sys/fs/cgroup/cpuacct/{path}/cpuacct.usage": used * 10**9,
    }


@pytest.mark.parametrize("group", [unified_group, legacy_group])
@pytest.mark.parametrize(
    "groups",
    [
        pytest.param({"my pod": (20, 19), "my pod/app": (None, 19)}, id="only the parent has a limit"),
        pytest.param({"my pod": (20, 19), "my pod/app": (80, 19)}, id="the parent is tighter"),
        pytest.param({"my pod": (80, 19), "my pod/app": (20, 19)}, id="the child is tighter"),
        pytest.param({"my pod": (80, 76), "my pod/app": (20, 5)}, id="a sibling fills the parent"),
        pytest.param({".": (20, 19), "my pod": (40, 19), "my pod/app": (80, 19)}, id="the grandparent"),
        pytest.param({".": (20, 19)}, id="only the container's own group is mounted"),
        pytest.param({"other": (20, 20), "my pod/app": (20, 19)}, id="an unrelated group is full"),
    ],
)
def test_the_tightest_limit_counts(tmp_path, group, groups):
    resources = Resources(tmp_path)
    write(tmp_path, {"proc/self/statm": "1 1 1"})
    for path, (limit, _) in groups.items():
        write(tmp_path, group(path, limit, 0))
    resources.cpu(0)
    for path, (limit, used) in groups.items():
        write(tmp_path, group(path, limit, used))
    assert (resources.cpu(100), resources.memory()) == pytest.approx((0.95, 0.95))


@pytest.mark.parametrize("own_limit", [None, 400])
def test_a_memory_limit_counts_on_a_v1_parent_that_is_not_mounted(tmp_path, own_limit):
    stat = f"hierarchical_memory_limit {100 * MB}\ntotal_inactive_file {4 * MB}"
    write(tmp_path, legacy_group(".", own_limit, 99))
    write(tmp_path, {"proc/self/statm": "1 1 1", "sys/fs/cgroup/memory/memory.stat": stat})
    assert Resources(tmp_path).memory() == pytest.approx(0.95)


@pytest.mark.parametrize("group", [unified_group, legacy_group])
def test_a_quota_over_the_machines_cores_is_not_the_limit(tmp_path, group):
    resources, cores = Resources(tmp_path), os.cpu_count()
    write(tmp_path, group(".", 400 * cores, 0))
    resources.cpu(0)
    write(tmp_path, group(".", 400 * cores, 95 * cores))
    assert resources.cpu(100) == pytest.approx(0.95)


def test_a_quota_set_between_readings_does_not_count_earlier_use(tmp_path):
    resources = Resources(tmp_path)
    write(tmp_path, unified_group(".", None, 5000))
    resources.cpu(0)
    write(tmp_path, unified_group(".", 20, 5000))
    assert resources.cpu(100) < 0.1
    write(tmp_path, unified_group(".", 20, 5019))
    assert resources.cpu(200) == pytest.approx(0.95)


def test_a_v1_quota_with_no_accounting_applies_to_this_process(tmp_path, monkeypatch):
    resources = Resources(tmp_path)
    write(
        tmp_path, {name: text for name, text in legacy_group("my pod", 20, 0).items() if "usage" not in name}
    )
    monkeypatch.setattr("time.process_time", lambda: 0)
    resources.cpu(0)
    monkeypatch.setattr("time.process_time", lambda: 19)
    assert resources.cpu(100) == pytest.approx(0.95)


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
