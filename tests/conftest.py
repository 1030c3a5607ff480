import gc
import os

import hypothesis
import pytest

import vlfix

pytest.register_assert_rewrite("launchers", "layouts", "ranks", "side_by_side")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.generate],  # shrinking a failure that builds models takes minutes
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

os.environ["OMP_NUM_THREADS"] = "1"  # fastest for tiny models, and safe to fork
gc.set_threshold(50_000)  # the default walks the heap again and again while torch is imported


def pytest_addoption(parser):
    parser.addoption("--fault", action="append", default=[], help="in the contract test, take only this fault")


@pytest.fixture(autouse=True)
def imports_out_of_the_collector():
    """Each trainer collects garbage, and would walk all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def stock_afterwards():
    yield
    vlfix.undo()


@pytest.fixture
def patched():
    vlfix.apply(strict=True)
