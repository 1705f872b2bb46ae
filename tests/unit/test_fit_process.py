"""The compiler's process: what it is given, what it may touch, and how it ends."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import venv
from pathlib import Path

import psutil
import pytest

from tests.waiting import wait_until
from tpu_ray.core.errors import Cause, GangError, InputError
from tpu_ray.fit.process import call_in_child, child_environment

ROOT = Path(__file__).parents[2]


def call(function, **options):
    return call_in_child("operator", "call", function, **options)


def test_nothing_can_turn_metadata_queries_or_a_tpu_backend_back_on(monkeypatch, tmp_path):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    monkeypatch.setenv("TPU_HOST_BOUNDS", "1,1,4")
    env = child_environment({"TPU_SKIP_MDS_QUERY": "", "JAX_PLATFORMS": "tpu", "LIBTPU_INIT_ARGS": "--flag"}, tmp_path)
    assert (env["TPU_SKIP_MDS_QUERY"], env["JAX_PLATFORMS"], env["LIBTPU_INIT_ARGS"]) == ("1", "cpu", "--flag")
    assert "TPU_HOST_BOUNDS" not in env


@pytest.mark.slow
@pytest.mark.compiler
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_prediction_connects_nowhere_leaves_no_file_and_loads_no_framework_in_the_caller(tmp_path):
    code = (
        "import sys; from tests.unit.test_fit import *;"
        "assert predict(FitSpec(Regression, sharded=True), V4_8, 4).fits;"
        "assert not {'jax', 'libtpu', 'ray'} & sys.modules.keys()"
    )
    trace, temporary = tmp_path / "trace", tmp_path / "tmp"
    temporary.mkdir()
    # strace fails every attempt before the kernel sees it, so even a broken guard would reach nothing.
    sends = "connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", f"-o{trace}", f"--trace={sends},openat,?mkdir,mkdirat"]
    subprocess.run(
        [*strace, f"--inject={sends}:error=ENETUNREACH", sys.executable, "-B", "-c", code],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(temporary), "PYTHONDONTWRITEBYTECODE": "1"},
        check=True,
    )
    calls = trace.read_text().splitlines()
    assert any("libtpu.so" in line for line in calls)
    assert [line for line in calls if re.search("AF_INET|libtpu_lock", line)] == []
    created = [line for line in calls if re.search(r"O_CREAT|mkdir(at)?\(", line)]
    assert any("tpu_driver" in line for line in created)
    assert [line for line in created if str(temporary) not in line] == []
    assert list(temporary.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_caller(ending, tmp_path):
    started, temporary = tmp_path / "started", tmp_path / "tmp"
    temporary.mkdir()
    # The workload starts a process of its own, then holds the GIL for good.
    work = f"subprocess.Popen(['sleep', '600']), open({str(started)!r}, 'w'), ctypes.PyDLL(None).sleep(600)"
    code = (
        "import ctypes, signal, subprocess; from tpu_ray.fit.process import call_in_child;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"call_in_child('operator', 'call', lambda: ({work}))"
    )

    def is_over(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with psutil.Popen([sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"TMPDIR": str(temporary)}) as caller:
        try:
            wait_until(started.exists)
            descendants = caller.children(recursive=True)
        finally:
            caller.send_signal(ending)
    assert len(descendants) >= 2
    wait_until(lambda: all(map(is_over, descendants)))
    assert list(temporary.iterdir()) == []


def test_the_child_gets_the_callers_path_folder_and_variables(tmp_path, monkeypatch):
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code" / "mine.py").write_text("import os\ndef look(): return os.getcwd(), os.environ['COLOUR']")
    monkeypatch.syspath_prepend(tmp_path / "my code")
    monkeypatch.chdir(tmp_path)
    assert call_in_child("mine", "look", env={"COLOUR": "red"}) == [str(tmp_path), "red"]


@pytest.mark.slow
def test_another_python_keeps_to_its_own_packages(tmp_path):
    venv.create(tmp_path, symlinks=True)
    python = str(tmp_path / "bin" / "python")
    assert call_in_child("sysconfig", "get_path", "data", python=python) == str(tmp_path)
    with pytest.raises(InputError, match=r"No module named 'jax'.*pip install"):
        call_in_child("tpu_ray.fit.compiler", "devices_of", python=python)


@pytest.mark.parametrize(
    ("ending", "cause"), [(signal.SIGKILL, Cause.HOST_MEMORY_EXHAUSTED), (signal.SIGTERM, Cause.HOST_CRASHED)]
)
def test_a_child_that_dies_is_diagnosed_with_its_last_words(ending, cause):
    with pytest.raises(GangError) as raised:
        call(lambda: (print("last words"), os.kill(os.getpid(), ending)))
    assert (raised.value.diagnosis.cause, raised.value.diagnosis.evidence) == (cause, "last words\n")


def test_a_child_that_hangs_meets_its_deadline():
    with pytest.raises(GangError, match=r"host_stalled.*after 0.2 s"):
        call(signal.pause, timeout_s=0.2)


def test_a_secret_in_an_exception_is_masked():
    with pytest.raises(GangError, match="ValueError") as raised:
        call(lambda: int(os.environ["HF_TOKEN"]), env={"HF_TOKEN": "hf_fit_secret"})
    assert "hf_fit_secret" not in str(raised.value)


def test_bad_input_stays_bad_input():
    def refuse():
        raise InputError("model.width is odd")

    with pytest.raises(InputError, match=r"^model\.width is odd$"):
        call(refuse)
    with pytest.raises(InputError, match=r"can't be sent.*lock"):
        call(threading.Lock().acquire)
    with pytest.raises(InputError, match="/no/such/python"):
        call(print, python="/no/such/python")
