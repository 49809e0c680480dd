import gc
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from fedsim.own_process import keep_freed_memory

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
keep_freed_memory()
gc.set_threshold(50_000)
os.fsync = lambda descriptor: None  # no test cuts the power, and the commands that tests start still sync
pytest.register_assert_rewrite("support")
sharing = ExitStack()


@pytest.fixture(scope="session", autouse=True)
def scratch_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDSIM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def shared_ray():
    """One private Ray for all tests that ask for it. They run in a row, and hand their actors on."""
    import ray

    from fedsim.config.schema import Engine
    from fedsim.engine.runtime.ray.concurrent_runs import shared_ray
    from fedsim.engine.runtime.ray.session import private_ray

    if not ray.is_initialized():
        sharing.enter_context(private_ray(cpus=3, gpus=0))
        sharing.enter_context(shared_ray([Engine()]))


def shares_ray(test):
    return test is not None and "shared_ray" in test.fixturenames


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for test in items:
        if {"cluster", "ray_with_gpu"} & set(test.fixturenames):
            test.add_marker(pytest.mark.ray)
    items.sort(key=shares_ray, reverse=True)
    for test in filter(shares_ray, items):
        test.add_marker(pytest.mark.ray)
        test.add_marker(pytest.mark.xdist_group("shared ray"))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    if not shares_ray(nextitem):
        sharing.close()


@pytest.fixture
def cifar():
    folder = os.environ.get("FEDSIM_TEST_DATA")
    if not folder:
        pytest.skip("FEDSIM_TEST_DATA does not name a folder with cifar10/ and cifar100-proxy/")
    return Path(folder)


def pytest_collection_finish():
    gc.freeze()  # what the imports made stays, and the collector would search it again and again
