"""The time budget and the file of a load's timings, and the memory that a load may use."""

import time
from types import SimpleNamespace

import mlx.core as mx
import pytest

from needle import MLXModel, Needle
from needle.errors import ModelLoadError
from needle.workers.inference import cgroups, device, timing
from needle.workers.inference.decoding.costs import COST_TIME_BUDGET
from needle.workers.inference.jobs import WorkCancelled
from needle.workers.inference.loading import calibration
from tests import tiny

MIB = 1 << 20
cpu_only = pytest.mark.skipif(not device.is_cpu(), reason="a GPU reports its own memory")


@pytest.fixture
def clock(monkeypatch):
    """A virtual clock, which each measurement advances by `step` seconds."""
    clock = SimpleNamespace(now=0.0, step=0.2, foreign_seconds_per_second=0)

    def measure_seconds(compute):
        clock.now += clock.step
        return clock.step

    monkeypatch.setattr(timing, "measure_seconds", measure_seconds)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(
        calibration,
        "_get_foreign_cpu_seconds",
        lambda: clock.now * clock.foreign_seconds_per_second,
    )
    return clock


def calibrate(clock, model_key=("tiny",), report=lambda progress: None):
    """Return the costs, and the virtual seconds that measuring them took."""
    start, model = clock.now, tiny.create_model(tiny.create_config("qwen3"))
    _, costs = calibration.create_calibrated_runner(
        model, model_key, needs_costs=True, report=report, checkpoint=lambda: None
    )
    return costs, clock.now - start


@pytest.mark.calibrated
def test_timing_on_a_slow_machine_is_bounded_and_reports_progress(clock):
    clock.step, progress_events = 1.0, []
    costs, seconds = calibrate(clock, report=progress_events.append)
    assert seconds <= timing.KERNEL_TIME_BUDGET + COST_TIME_BUDGET + 3 * clock.step
    assert len(costs.token_counts) >= 2
    amounts = [progress.done for progress in progress_events]
    assert amounts == sorted(amounts)
    assert len(set(amounts)) > 5
    assert amounts[-1] == progress_events[-1].total


@pytest.mark.calibrated
def test_timing_can_be_cancelled(clock):
    def cancel_after_a_second(progress):
        if clock.now > 1:
            raise WorkCancelled

    with pytest.raises(WorkCancelled):
        calibrate(clock, report=cancel_after_a_second)
    assert clock.now < 2


@pytest.mark.calibrated
def test_timings_are_reused_only_for_the_same_model_and_from_an_intact_file(clock, tmp_path):
    costs, seconds = calibrate(clock)
    assert seconds > 0
    assert calibrate(clock) == (costs, 0)
    (path,) = (tmp_path / "cache" / "timings").iterdir()
    for content in path.read_bytes()[:-9], b'{"costs": 7}', b"":
        path.write_bytes(content)
        assert calibrate(clock)[1] > 0
    assert calibrate(clock, None)[1] > 0
    assert list(path.parent.iterdir()) == [path]
    assert calibrate(clock, ("other",))[1] > 0


@pytest.mark.calibrated
@pytest.mark.parametrize("is_busy", [False, True])
def test_timings_from_a_busy_machine_expire_early(clock, monkeypatch, is_busy):
    clock.step, clock.foreign_seconds_per_second = 0.01, 1000 if is_busy else 0
    calibrate(clock)
    later = time.time() + calibration.NOISY_LIFETIME + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert (calibrate(clock)[1] > 0) == is_busy


@pytest.fixture
def write_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT_DIRECTORY", tmp_path / "cgroup")

    def write_files(membership, files):
        cgroups.MEMBERSHIP_FILE.write_text(membership)
        for name, content in files.items():
            path = cgroups.MOUNT_DIRECTORY / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"memory.max": "max", "memory.current": 5}, []),
        (
            "0::/pod/app\n",
            {
                "pod/app/memory.max": "max",
                "pod/memory.max": 900,
                "pod/memory.current": 700,
                "pod/memory.stat": "anon 400\nactive_file 100\ninactive_file 200",
            },
            [(900, 500)],
        ),
        (  # Version 1, in a container that mounts only its own group.
            "4:memory:/docker/1f\n3:cpu:/\n",
            {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 950},
            [(900, 0)],
        ),
    ],
)
def test_memory_limits_are_read_from_every_enclosing_cgroup(
    write_cgroup, membership, files, expected
):
    assert list(cgroups.list_memory_limits()) == []
    write_cgroup(membership, files)
    assert list(cgroups.list_memory_limits()) == expected


@cpu_only
@pytest.mark.one_loop
async def test_the_default_cache_is_a_third_of_what_the_container_has_left(qwen, write_cgroup):
    write_cgroup("0::/\n", {"memory.max": 2000 * MIB, "memory.current": 800 * MIB})
    assert device.get_memory_bytes() == 2000 * MIB
    async with Needle([], model=qwen) as agent:
        await agent.load()
        engine = tiny.get_engine(agent)
        cache_bytes = engine.scheduler.cache.capacity * engine.runner.token_bytes
    assert cache_bytes == pytest.approx(400 * MIB, rel=0.01)


@cpu_only
@pytest.mark.one_loop
async def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(qwen, write_cgroup):
    write_cgroup("0::/\n", {"memory.max": 2000 * MIB, "memory.current": 1900 * MIB})
    mx.clear_cache()
    progress_events = []
    with pytest.raises(ModelLoadError, match=r"does not fit in memory.*0\.10 GiB is available"):
        await Needle([], model=MLXModel(qwen)).load(on_progress=progress_events.append)
    assert progress_events == []
