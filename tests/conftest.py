import os
import signal
from importlib.util import find_spec

import pytest
from hypothesis import settings

from tests.environ import putenv
from tests.speed import FOR_SPEED
from tests.standins.compiler import standin_compiler
from tests.standins.mlflow_server import mlflow_server
from tpu_ray.core.settings import use_spellings

os.putenv = putenv

# Before any of these libraries is imported: by default each of them calls out.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    RAY_USAGE_STATS_ENABLED="0",
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS="cpu",
)

os.environ.update(FOR_SPEED)

# A suite started in the background ignores SIGINT, and so would the commands to which tests send Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


SHARED_PODS = {"v4_8", "two_v4_16", "v4_32"}


def group_of(item):
    """Two processes take the groups in this order. The pods of one group would be in each other's way."""
    if item.path.parent.name != "pod" or "compiler_env" in item.fixturenames:
        return 2, item.path.stem
    return (0, "shared-pods") if SHARED_PODS & set(item.fixturenames) else (1, "own-pods")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # A pod starts when it is first needed and is never quite idle, so the largest comes last.
    items.sort(key=lambda item: (group_of(item)[0], "v4_32" in item.fixturenames))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)[1]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """The real TPU compiler gets none of the suite's flags. A fixture would come too late for those of a module."""
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("compiler"):
            patch.delenv("XLA_FLAGS")
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("compiler") and not find_spec("libtpu"):
        pytest.skip("needs the TPU compiler, libtpu, which `make test-compiler` installs")


@pytest.fixture(params=["stand-in", pytest.param("libtpu", marks=pytest.mark.compiler)])
def compiler_env(request, tmp_path_factory):
    """Variables for `fit`'s process: once with a stand-in for the TPU compiler, and once with the real one."""
    return standin_compiler(tmp_path_factory.mktemp("compiler")) if request.param == "stand-in" else {}


@pytest.fixture(scope="session")
def server_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mlflow")


@pytest.fixture(scope="session")
def server(server_folder):
    """The URL of an MLflow server. Tests keep to experiments of their own."""
    with mlflow_server(server_folder) as url:
        yield url


@pytest.fixture(scope="session", autouse=True)
def _own_config_folder(tmp_path_factory):
    """`up` remembers its pod there."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(autouse=True)
def _librarys_own_spellings():
    """The pipeline sets its own for the whole process."""
    yield
    use_spellings({})


@pytest.fixture
def pipeline_spellings():
    from pipelines.validation import SPELLINGS

    use_spellings(SPELLINGS)
