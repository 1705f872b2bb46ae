"""tpu-ray exec, with JAX."""

import re
import signal
import subprocess
import textwrap

import psutil

from tests.pod.pods import is_running
from tests.waiting import wait_until

SUM = "multihost_utils.process_allgather(jax.numpy.ones(())).sum()"
IMPORTS = "import os, sys, time, jax, tpu_ray\nfrom jax.experimental import multihost_utils\n"


def script(user, code, name="train.py"):
    (user.folder / name).parent.mkdir(exist_ok=True)
    (user.folder / name).write_text(textwrap.dedent(code))
    return name


def diagnosed(run):
    found = run.finish(1).summary["diagnosis"]
    return found["cause"], found["hosts"]


def test_the_one_line_device_check_just_works(user, v4_32):
    run = user.exec("v4-32", v4_32, "-c", "import jax; print(jax.device_count(), '[bold]devices\\x1b[2J')").finish()
    assert re.fullmatch(r"(\[hosts? [\d, -]+\] 16 \[bold\]devices\n)+", run.stdout)
    assert run.stderr == "Running with jax, since the script imports jax. --framework chooses another.\n"


def test_a_script_behaves_as_under_python(user, two_v4_16):
    script(user, "WORD = 'from a sibling'", "my code/sibling.py")
    script(user, "a setting", "my code/settings.txt")
    name = script(
        user,
        """
        import atexit, os, pickle, sys
        assert "jax" not in sys.modules and "numpy" not in sys.modules
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax, sibling

        class Mine: ...

        if __name__ == "__main__":
            jax.distributed.initialize()
            assert type(pickle.loads(pickle.dumps(Mine()))) is Mine
            atexit.register(print, "at exit")
            print(jax.numpy.zeros(1).dtype, jax.process_count(), sibling.WORD, open(sys.argv[1]).read(), sys.argv[2:])
            open("model.bin", "w").write(os.environ["TPU_WORKER_ID"] + os.environ["MINE"])
            sys.exit(0)
        """,
        "my code/train.py",
    )
    run = user.exec(
        "v4-16", two_v4_16, "--env", "MINE=a=b", name, "my code/settings.txt", "--slice", "-c", "$HOME"
    ).finish()
    assert "float64 2 from a sibling a setting ['--slice', '-c', '$HOME']" in run.stdout
    assert "at exit" in run.stdout
    written = {str(path.relative_to(run.folder)): path.read_text() for path in run.folder.glob("files/*/**/*.*")}
    assert written == {"files/host0/model.bin": "0a=b", "files/host1/model.bin": "1a=b"}


def test_a_script_gets_its_repository_and_large_results_are_fetched_later(user, two_v4_16):
    script(user, "SIZE = 65 * 2**20", "sizes.py")
    script(user, "*.log", ".gitignore")
    script(user, "", "old.log")
    code = """
        import os, sys
        sys.path.append(os.path.dirname(sys.path[0]))
        import sizes
        print("log shipped:", os.path.exists("../old.log"))
        open("model.bin", "wb").write(b"w" * (sizes.SIZE if os.environ["TPU_WORKER_ID"] == "1" else 1))
    """
    script(user, code, "examples/train.py")
    subprocess.run(["git", "init", "-q", user.folder], check=True)
    run = user.exec("v4-16", two_v4_16, "train.py", cwd=user.folder / "examples").finish()
    assert ("log shipped: False" in run.stdout, "old.log (ignored)" in run.stderr) == (True, True)
    assert [path.parent.name for path in run.folder.glob("files/*/model.bin")] == ["host0"]
    assert f"tpu-ray fetch {run.folder}" in run.stdout
    user.tpu_ray("fetch", run.folder, "--cluster", two_v4_16).finish()
    assert (run.folder / "files/host1/model.bin").read_bytes() == b"w" * 65 * 2**20


def test_a_script_on_two_slices_has_a_named_run_with_its_parameters_and_step_times(user, two_v4_16):
    body = f"""
        import argparse, dataclasses
        Model = dataclasses.make_dataclass("Model", ["width"], slots=True)
        tpu_ray.log_params(argparse.Namespace(lr=0.5, hf_token="hushed"), model=Model(8))
        for step in (1, 3):
            time.sleep(0.4)
            tpu_ray.report(step, hosts={SUM})
    """
    options = ("--num-slices", "2", "--experiment", "mine", "--run-name", "first")
    run = user.exec("v4-16", two_v4_16, *options, script(user, IMPORTS + textwrap.dedent(body))).finish()
    stored = user.mlflow().get_run(run.summary["mlflow_run_id"])
    assert (user.mlflow().get_experiment(stored.info.experiment_id).name, stored.info.run_name) == ("mine", "first")
    assert {"lr": "0.5", "hf_token": "***", "model.width": "8"}.items() <= stored.data.params.items()
    assert (stored.data.metrics["train/hosts"], stored.data.metrics["train/step_time_s"] >= 0.2) == (4, True)


def test_a_module_that_fails_on_one_host_stops_all(user, two_v4_16):
    script(
        user,
        "import os, sys, time\nsys.exit(3) if os.environ['TPU_WORKER_ID'] == '1' else time.sleep(999)",
    )
    run = user.exec("v4-16", two_v4_16, "-m", "train")
    assert diagnosed(run) == ("user_error", [1])
    assert "SystemExit: 3" in run.stderr
    assert not any(is_running(run.runtime_pid(rank)) for rank in (0, 1))


def test_a_host_that_never_starts_jax_is_named(user, two_v4_16):
    code = "import os\nif os.environ['TPU_WORKER_ID'] == '0':\n    import jax; jax.devices()"
    assert diagnosed(user.exec("v4-16", two_v4_16, "-c", code)) == ("host_missing", [1])


def test_a_script_that_finds_fewer_devices_than_the_slice_has_is_stopped(user, two_v4_16):
    run = user.exec("v4-16", two_v4_16, "--env", "JAX_NUM_CPU_DEVICES=1", "-c", "import jax; jax.devices()")
    assert diagnosed(run) == ("topology_unavailable", [0, 1])


def test_long_silence_only_brings_a_warning_with_stacks(user, two_v4_16):
    gate = user.folder / "gate"
    name = script(user, f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.05)")
    run = user.exec("v4-16", two_v4_16, "--timeout", "silence_s=1", name)
    run.wait_for(lambda: "train.py:2 in <module>" in run.stderr)
    gate.touch()
    assert "has been silent" in run.finish().stderr


def test_a_flood_of_output_blocks_and_exhausts_nothing(user, two_v4_16):
    run = user.exec(
        "v4-16",
        two_v4_16,
        "-c",
        "import os\nfor _ in range(3000): os.write(1, (b'x' * 999 + b'\\n') * 200)\nprint('end')",
    )
    driver, most = psutil.Process(run.process.pid), 0

    def ended():
        nonlocal most
        most = max(most, driver.memory_info().rss)
        return run.process.poll() is not None

    wait_until(ended, 200)
    assert most < 500 * 2**20, "1.2 GB was printed"
    assert "lines dropped" in run.finish().stdout
    assert run.stdout.endswith("] end\n")


def test_report_brings_the_watchdog_mlflow_and_restarts_that_find_the_scripts_own_checkpoint(user, two_v4_16):
    body = f"""
        first = int(open("saved").read()) if os.path.exists("saved") else 0
        for step in range(first + 1, 9):
            if step == 5 and not first and tpu_ray.current_host().rank == 0:
                time.sleep(999)
            tpu_ray.report(step, loss={SUM} / step)
            open("saved", "w").write(str(step))
    """
    name = script(user, IMPORTS + textwrap.dedent(body))
    options = ("--stall-timeout", "3", "--max-restarts", "1", "--tracking-uri", user.tracking_uri)
    run = user.exec("v4-16", two_v4_16, *options, name).finish()
    [restart] = run.events("restart")
    assert (restart["diagnosis"]["cause"], restart["diagnosis"]["hosts"]) == ("host_stalled", [0])
    history = user.mlflow().get_metric_history(run.summary["mlflow_run_id"], "train/loss")
    assert [(point.step, round(point.value * point.step)) for point in history] == [(step, 2) for step in range(1, 9)]


def test_a_long_compile_or_save_is_no_stall_and_recompiling_brings_a_warning(user, two_v4_16):
    body = """
        def traced(x):
            if x.size == 9 and tpu_ray.current_host().rank == 1:
                time.sleep(4)
            return x.sum()

        def save_model():
            time.sleep(4)

        for step in range(1, 12):
            if step == 11:
                save_model()
            tpu_ray.report(step, loss=jax.jit(traced)(jax.numpy.ones(step)) if step > 3 else 0)
    """
    name = script(user, IMPORTS + textwrap.dedent(body))
    run = user.exec("v4-16", two_v4_16, "--stall-timeout", "2", name).finish()
    assert [found["summary"].partition(":")[0] for found in run.summary["findings"]] == ["the step keeps recompiling"]


def test_ctrl_c_ends_the_script_everywhere(user, two_v4_16):
    run = user.exec("v4-16", two_v4_16, "-c", "import time; print('up'); time.sleep(999)")
    run.wait_for(lambda: "up" in run.stdout)
    run.process.send_signal(signal.SIGINT)
    assert run.finish(130).summary["status"] == "interrupted"
    assert not any(is_running(run.runtime_pid(rank)) for rank in (0, 1))
