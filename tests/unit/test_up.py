"""`up` and `down`, as far as they go without hosts. tests/pod/test_up.py has the hosts."""

import ast
import io
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.standins.gcloud import install_gcloud, node
from tests.standins.metadata import fake_metadata, gce_values
from tpu_ray.cli.main import app
from tpu_ray.cluster.local.single_host import ThisVm
from tpu_ray.core.errors import InputError
from tpu_ray.core.redaction import redact
from tpu_ray.deploy import remote
from tpu_ray.deploy.requirements import Requirements
from tpu_ray.deploy.wheel import own_wheel
from tpu_ray.emulator.hardware import host_variables
from tpu_ray.slices.shape import resolve_slice

REPOSITORY = Path(__file__).parents[2]
V4_32 = resolve_slice("v4-32")


@pytest.fixture(autouse=True)
def only_standins(tmp_path, monkeypatch):
    """The real ssh and gcloud are out of reach."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return CliRunner().invoke(app, arguments)


def fake_ssh(tmp_path, program):
    (tmp_path / "bin/ssh").write_text(f"#!{sys.executable}\nimport sys, time\n{program}")
    (tmp_path / "bin/ssh").chmod(0o755)


def test_a_dry_run_prints_gclouds_commands_and_only_describes(tmp_path):
    calls = install_gcloud(tmp_path / "bin", node("my-pod", ["10.77.0.1"]))
    for command in ("up", "down"):
        done = run(command, "my-pod", "--zone", "us-central2-b", "--dry-run")
        commands = [shlex.split(line) for line in done.stdout.splitlines() if not line.startswith("#")]
        assert {" ".join(words[:5]) for words in commands} == {
            f"gcloud compute tpus tpu-vm {v}" for v in ("ssh", "scp")
        }
        assert commands[1][5:8] == ["my-pod", "--zone=us-central2-b", "--worker=all"]
    assert [call[2:5] for call in calls()] == [["tpu-vm", "describe", "my-pod"]] * 2


def test_dry_runs_manifests_and_help_import_no_ray():
    program = (
        "import sys\nfrom tpu_ray.cli.main import app\n"
        "for words in ('up --hosts a,b --dry-run', 'down --help', 'manifest v4-8 --image i'):\n"
        "    assert not app(words.split(), standalone_mode=False)\n"
        "assert not {'ray', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "Give either"),
        (["my-pod"], "Give either"),
        (["my-pod", "--zone", "z", "--hosts", "a"], "Give either"),
        (["--hosts", "a,b,a"], "names a twice"),
        (["--hosts", "a,,b"], "'' is not the name of a host"),
        (["--hosts", "a,-oPort=1"], "not the name of a host"),
        (["--hosts", "a,$(b)"], "not the name of a host"),
        (["my pod; ls", "--zone", "z"], "not the name of a TPU"),
        (["--hosts", "a", "--framework", "keras"], "jax, torch_xla"),
        (["--hosts", "a", "--requirements", "none.txt"], "Can't read none.txt"),
        (["--hosts", "a"], "`ssh` is not on the PATH"),
        (["my-pod", "--zone", "z"], "`gcloud` is not on the PATH"),
    ],
)
def test_bad_input_is_refused(arguments, complaint):
    done = run("up", *arguments)
    assert (done.exit_code, complaint in done.stderr) == (2, True), done.output


def test_a_tpu_that_is_unknown_or_gone_is_only_described(tmp_path):
    calls = install_gcloud(tmp_path / "bin", node("my-pod", [], "PREEMPTED"))
    unknown, gone = (run("up", name, "--zone", "z") for name in ("typo", "my-pod"))
    assert (unknown.exit_code, "NOT_FOUND" in unknown.stderr) == (2, True)
    assert (gone.exit_code, "preempted: the TPU my-pod is PREEMPTED" in gone.stderr) == (1, True)
    assert [call[3] for call in calls()] == ["describe"] * 3


def test_a_host_that_hangs_is_named_at_the_deadline(tmp_path):
    fake_ssh(tmp_path, "time.sleep(600) if 'b' in sys.argv else print('tpu-ray-reply {}')")
    done = run("up", "--hosts", "a,b", "--step-timeout", "2")
    assert (done.exit_code, "host_stalled: b: `prepare` did not end in 2 s" in done.stderr) == (1, True), done.output


def test_the_hosts_side_suits_an_old_python_with_no_packages():
    for path in Path(remote.__file__).parent.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))))
        imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        assert {name.partition(".")[0] for name in imported} <= sys.stdlib_module_names


def test_the_wheel_is_the_same_from_a_checkout_and_from_an_installed_copy(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPOSITORY, check=True
    )
    [built] = tmp_path.glob("*.whl")
    name, content = own_wheel()

    def code_in(wheel):
        archive = zipfile.ZipFile(wheel)
        return {path: archive.read(path) for path in archive.namelist() if ".dist-info/" not in path}

    assert (name, code_in(io.BytesIO(content))) == (built.name, code_in(built))
    # A wheel and a git URL both leave this. The second is what `up` finds when it is run again on worker 0.
    for index, wheel in enumerate((built, io.BytesIO(content))):
        zipfile.ZipFile(wheel).extractall(site := tmp_path / f"site{index}")
        program = "import sys; from tpu_ray.deploy.wheel import *; sys.stdout.buffer.write(own_wheel()[1])"
        again = subprocess.check_output([sys.executable, "-S", "-c", program], env={**os.environ, "PYTHONPATH": site})
        assert code_in(io.BytesIO(again)) == code_in(built)
    assert again == content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requirements_are_read_as_pip_would(tmp_path, encoding):
    (tmp_path / "sub folder").mkdir()
    (tmp_path / "sub folder/more.txt").write_text("-c pins.txt\nown-1-py3-none-any.whl\ntpu_ray @ file:///somewhere")
    (tmp_path / "sub folder/pins.txt").write_text("numpy<3")
    (tmp_path / "sub folder/own-1-py3-none-any.whl").write_text("content")
    lines = [
        "# für später",
        "einops>=0.8 \\",
        "  --hash=sha256:ab  # why",
        "-r sub folder/more.txt",
        "--extra-index-url https://example.com/simple",
        "git+https://example.com/a.git#egg=a",
    ]
    (tmp_path / "r.txt").write_bytes("\r\n".join(lines).encode(encoding))
    found = Requirements()
    found.read(tmp_path / "r.txt")
    assert found == Requirements(
        ["einops>=0.8    --hash=sha256:ab", "./wheels/own-1-py3-none-any.whl", lines[-1]],
        ["numpy<3"],
        [lines[-2]],
        {"own-1-py3-none-any.whl": b"content"},
    )


@pytest.mark.parametrize("line", ["-e .", "./src", "mine @ file:///src", "-f ./wheels", "two words", "-r r.txt"])
def test_requirements_that_no_host_could_meet_are_refused(tmp_path, line):
    (tmp_path / "r.txt").write_text(line)
    with pytest.raises(InputError, match=r"can't install|includes itself"):
        Requirements().read(tmp_path / "r.txt")


def test_a_pods_vm_says_which_worker_it_is_and_gives_the_up_command():
    with fake_metadata(gce_values(V4_32, 2)) as server:
        found = ThisVm.find(4, server.env).why_not(V4_32, 1)
    assert "this is worker 2 of 4" in found.summary
    assert "`tpu-ray up my-pod --zone us-central2-b`" in found.fix


def test_one_of_several_single_host_slices_gives_the_up_command_too():
    shape = resolve_slice("v4-8")
    with fake_metadata(gce_values(shape, 0, multislice=(0, 2, "127.0.0.1"))) as server:
        vm = ThisVm.find(4, server.env)
    assert "`tpu-ray up my-pod --zone us-central2-b`" in vm.why_not(shape, 2).fix
    assert "Ask for v4-8" in vm.why_not(shape, 3).fix
    assert vm.why_not(shape, 1) is None


@pytest.mark.parametrize(
    ("changes", "summary", "fix"),
    [
        ({}, "worker 1 of 4", "`tpu-ray up --hosts a,b,c,d`"),
        ({"KUBERNETES_SERVICE_HOST": "x"}, "worker 1 of 4", "`tpu-ray manifest v4-32 --image IMAGE`"),
        ({"TPU_ACCELERATOR_TYPE": "", "TPU_WORKER_HOSTNAMES": ""}, "nor metadata name", "tpu-ray up NAME --zone"),
        ({"TPU_ACCELERATOR_TYPE": "v4-8"}, "this machine is a v4-8, not v4-32", "Ask for v4-8"),
        ({"TPU_ACCELERATOR_TYPE": "v5litepod-8"}, "worker 1 of 2", "tpu-ray up"),
    ],
)
def test_without_metadata_the_variables_decide_what_to_say(changes, summary, fix):
    variables = host_variables(V4_32, "pod", 1) | {"TPU_WORKER_HOSTNAMES": "a,b,c,d"} | changes
    found = ThisVm.find(4, variables).why_not(V4_32, 1)
    assert (summary in found.summary, fix in found.fix) == (True, True), found


def test_pips_options_variables_and_this_checkout_are_taken(tmp_path, monkeypatch):
    monkeypatch.setenv("INDEX_TOKEN", "very-secret")
    index = "-i https://${INDEX_TOKEN}@example.com/${NOT_SET_HERE} --trusted-host example.com"
    (tmp_path / "r.txt").write_text(f"{index}\n--pre\n-e {REPOSITORY}\n-e /elsewhere/tpu_ray")
    found = Requirements()
    found.read(tmp_path / "r.txt")
    options = ["-i https://very-secret@example.com/${NOT_SET_HERE}", "--trusted-host example.com", "--pre"]
    assert found == Requirements(options=options)
    assert "very-secret" not in redact(options[0])
