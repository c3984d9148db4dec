"""Which runs share a program, and which devices they take."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsjax.engine.population import MAX_PADDING_RATIO, MemberSpec, Population, group_members
from fsjax.engine.schedule import Schedule
from fsjax.engine.scheduling import Job, run_jobs
from fsjax.methods.neutral import NeuTraLADMethod

METHOD = NeuTraLADMethod()


@given(st.lists(st.tuples(st.sampled_from([8, 32, 512]), st.integers(2, 2000)), min_size=1))
def test_no_run_pays_much_for_the_padding_of_another(sizes):
    members = [MemberSpec(METHOD, Schedule(batch_size=b), 0, np.arange(n)) for b, n in sizes] * 2
    groups = group_members(members)
    assert sorted(index for group in groups for index in group) == list(range(len(members)))
    assert len(groups) <= len(sizes)
    for group in ([members[index] for index in indices] for indices in groups):
        padded = max(x.batch_size for x in group) * max(x.step_count for x in group)
        assert padded <= MAX_PADDING_RATIO * min(x.batch_size * x.step_count for x in group)


def test_jobs_run_at_once_on_disjoint_devices_and_later_ones_wait():
    barrier = threading.Barrier(2, timeout=30)

    def meet(devices):
        barrier.wait()
        yield devices

    jobs = [Job(meet, 2), Job(meet, 1), Job(lambda devices: iter([devices]), 3)]
    *together, last = run_jobs(jobs, ("a", "b", "c"))
    assert sorted(together) == [("a", "b"), ("c",)] and last == ("a", "b", "c")


def test_an_error_in_one_job_reaches_the_caller():
    jobs = [Job(lambda _: iter(range(10**9)), 1), Job(lambda _: (1 / x for x in [0]), 1)]
    with pytest.raises(ZeroDivisionError):
        list(run_jobs(jobs, ("a", "b")))


@pytest.mark.parametrize(
    ("method", "shape", "width"),
    [(METHOD, (6,), 4), (NeuTraLADMethod(network="image", transformations=15), (28, 28, 1), 1)],
)
def test_on_a_gpu_only_small_runs_train_under_vmap(emulate_platform, method, shape, width):
    emulate_platform("gpu")
    members = [MemberSpec(method, Schedule(batch_size=512), s, np.arange(512)) for s in range(4)]
    assert Population(members, np.zeros((512, *shape), "f"), memory=1 << 36).width == width
