import os
import signal
from importlib.util import find_spec

import pytest
from hypothesis import settings

from tests.standins.compiler import standin_compiler
from tpu_ray.core.settings import use_spellings

# Before any of these libraries is imported: by default each of them calls out.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    RAY_USAGE_STATS_ENABLED="0",
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS="cpu",
)

# A suite started in the background ignores SIGINT, and so would the commands to which tests send Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests on a pod run one at a time and in order. A second process runs the others beside them."""
    for item in items:
        needs_pod = item.path.parent.name == "pod" and "compiler_env" not in item.fixturenames
        item.add_marker(pytest.mark.xdist_group("pod" if needs_pod else item.path.stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("compiler") and not find_spec("libtpu"):
        pytest.skip("needs the TPU compiler, libtpu, which `make test-compiler` installs")


@pytest.fixture(params=["stand-in", pytest.param("libtpu", marks=pytest.mark.compiler)])
def compiler_env(request, tmp_path_factory):
    """Variables for `fit`'s process: once with a stand-in for the TPU compiler, and once with the real one."""
    return standin_compiler(tmp_path_factory.mktemp("compiler")) if request.param == "stand-in" else {"XLA_FLAGS": ""}


@pytest.fixture(autouse=True)
def _librarys_own_spellings():
    """The pipeline sets its own for the whole process."""
    yield
    use_spellings({})


@pytest.fixture
def pipeline_spellings():
    from pipelines.validation import SPELLINGS

    use_spellings(SPELLINGS)
