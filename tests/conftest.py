"""Fixtures. Each pytest process has a cluster that its tests share, so they run side by side."""

import gc
import itertools
import os
import signal
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from harness import FULL, TESTS, Cluster, Project, cluster_needs
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Under `&` or nohup, pytest starts with these ignored, which every command would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

os.environ["PYTHONPATH"] = str(TESTS / "fixtures/site")
gc.set_threshold(200_000)

ON_THE_CLUSTER = [pytest.mark.cluster, pytest.mark.slow]


@pytest.hookimpl(tryfirst=True)  # xdist and `-m` must see the marks that this adds.
def pytest_collection_modifyitems(config, items):
    if not FULL:
        config.hook.pytest_deselected(items=list(filter(is_left_to_full, items)))
        items[:] = itertools.filterfalse(is_left_to_full, items)
    for item in items:
        if {"shared_cluster", "new_cluster", "nfs_cluster"} & set(item.fixturenames):
            item.add_marker(pytest.mark.cluster)
            item.add_marker(pytest.mark.slow)
        if "nfs_project" in item.fixturenames:
            item.add_marker(pytest.mark.nfs)
            item.add_marker(pytest.mark.xdist_group("nfs"))  # So that they share one cluster.
    items[:] = in_running_order(items)


def is_left_to_full(item):
    """A slow test of both backends runs in CI on Slurm alone, unless it is marked `local_too`."""
    marks = {mark.name for mark in item.iter_markers()}
    backend = getattr(item, "callspec", None) and item.callspec.params.get("either_project")
    slow_here = backend == "project" and "slow" in marks
    return "full" in marks or (slow_here and "local_too" not in marks)


def in_running_order(items):
    """Cluster tests mostly wait, so they go among the slow ones that keep the cores busy. The quick
    ones come last, and fill the time while the longest end."""
    on_cluster = [item for item in items if item.get_closest_marker("cluster")]
    slow = [item for item in items if item.get_closest_marker("slow") and item not in on_cluster]
    place = {item: 0.8 * n / len(on_cluster) for n, item in enumerate(on_cluster)}
    place |= {item: n / len(slow) for n, item in enumerate(slow)}
    return sorted(items, key=lambda item: place.get(item, 1))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and item.get_closest_marker("cluster"):
        report.outcome = "failed"
        report.longrepr = f"CI must not skip a cluster test: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def own_environment():
    """A test that calls our code in this process may set variables, as `xp` does for its jobs."""
    with mock.patch.dict(os.environ):
        yield


def clusters():
    """Yields a function that starts a cluster, then takes down all that it started."""
    if needs := cluster_needs():
        pytest.skip(needs)
    started = []
    with tempfile.TemporaryDirectory(prefix="minislurm-") as folder:

        def start(**settings):
            started.append(Cluster(Path(folder) / str(len(started)), **settings))
            return started[-1].up()

        yield start
        for cluster in started:
            cluster.down()


@pytest.fixture
def new_cluster():
    """For a test that changes or breaks its cluster: `new_cluster(NO_ACCOUNTING="1")`."""
    yield from clusters()


@pytest.fixture(scope="session")
def shared_cluster():
    for start in clusters():
        yield start()


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.cancel_all()


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    yield project
    project.close()


@pytest.fixture
def slurm_project(tmp_path, cluster):
    project = Project(tmp_path / "project", cluster)
    yield project
    project.close()


@pytest.fixture(scope="session")
def nfs_cluster():
    for start in clusters():
        yield start(NFS=os.environ.get("NFS_VERSION", "4.2"))


@pytest.fixture
def nfs_project(tmp_path, nfs_cluster):
    """On real NFS with its default caching, of the version in NFS_VERSION."""
    root = nfs_cluster.folder / "share" / tmp_path.name
    project = Project(root, nfs_cluster, tmp_path / "scratch")
    yield project
    project.close()


@pytest.fixture(params=["project", pytest.param("slurm_project", marks=ON_THE_CLUSTER)])
def either_project(request):
    """The toy project, once on each backend."""
    return request.getfixturevalue(request.param).train()
