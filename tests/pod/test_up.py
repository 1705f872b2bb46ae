"""From four bare hosts to a training run and back. The tests run in order, since each step takes a while."""

import json
import platform
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest

from tests.pod.commands import REPOSITORY
from tests.standins.gcloud import install_gcloud, multislice, node
from tests.standins.vms import HOME, fresh_pod
from tests.standins.wheelhouse import write_wheel
from tpu_ray.slices.shape import resolve_slice

HOSTS = ("--hosts", "vm0,vm1,vm2,vm3")
GCLOUD = ("my-pod", "--zone", "us-central2-b", "--project", "my-project")
REQUIREMENTS = ("--requirements", "my $(needs) & more.txt")
ZONE = GCLOUD[1:3]
ACTIVATE = "source ~/.tpu-ray/activate"
RAYLET = "pgrep -x raylet || true"
HOLD_THE_SLICE = """
import os, ray, socket, sys, tpu_ray
ray.init()
with tpu_ray.reserve("v4-32", framework=None) as gang:
    print("holding", flush=True)
    for _ in sys.stdin:
        print(gang.run(socket.gethostname), flush=True)
    os._exit(0)
"""


SHOW_SURROUNDINGS = """
import json, os, resource, socket, zlib
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
found = {**os.environ, "niceness": os.nice(0), "oom_score_adj": open("/proc/self/oom_score_adj").read()}
found["PWD"] = found["PWD"] == os.getcwd()
found |= {key: status[key] for key in ("SigBlk", "SigIgn", "Umask", "Cpus_allowed", "Groups")}
found |= {key: resource.getrlimit(getattr(resource, key)) for key in dir(resource) if key.startswith("RLIMIT_")}
sums = {key: zlib.crc32(str(value).encode()) for key, value in found.items()}
print(json.dumps(sums | {"host": socket.gethostname()}))
"""
NOT_AS_OVER_SSH = {
    # A login's own.
    *("OLDPWD", "PS1", "SSH_CLIENT", "SSH_CONNECTION", "VIRTUAL_ENV_PROMPT", "_", "RAY_ADDRESS"),
    # What docs/scripts.md lists.
    *("JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX", "JAX_NUM_CPU_DEVICES", "JAX_PLATFORMS", "PYTHONUNBUFFERED"),
    *("TMPDIR", "oom_score_adj", "PYTHONPATH", "RAY_JOB_STOP_WAIT_TIME_S"),
    *("RAY_worker_niceness", "TPU_RAY_STARTED_BY_UP"),
}


def tpu_ray(vms, *arguments, expected=0):
    done = vms.on_laptop(sys.executable, "-m", "tpu_ray.cli", *arguments)
    assert done.returncode == expected, done.stdout
    return done.stdout


def require(vms, word):
    """One package from the index, and one wheel from the laptop, whose version never changes."""
    write_wheel(vms.folder, "mine", "1.0", {"mine.py": f"word = {word!r}".encode()})
    (vms.folder / REQUIREMENTS[1]).write_text("\ufeffgreeting<2  # 2 is rude\r\n./mine-1.0-py3-none-any.whl\r\n")


@pytest.fixture(scope="module")
def vms(tmp_path_factory):
    with fresh_pod(tmp_path_factory.mktemp("pod"), resolve_slice("v4-32")) as vms:
        for release in ("1.0", "2.0"):
            write_wheel(vms.folder / "index/wheels", "greeting", release, {"greeting.py": b""})
        write_wheel(vms.folder / "index/wheels", "numpy", "2.999")
        require(vms, "first")
        vms.gcloud_calls = install_gcloud(vms.folder / "bin", node("my-pod", [host.address for host in vms.hosts]))
        yield vms


@pytest.fixture(scope="module")
def one_host_short(vms):
    return tpu_ray(vms, "up", "--hosts", "vm0,vm1,vm2", *REQUIREMENTS, expected=1)


@pytest.fixture(scope="module")
def first_up(vms, one_host_short):
    return tpu_ray(vms, "up", *HOSTS, *REQUIREMENTS)


@pytest.fixture(scope="module")
def job(vms, first_up):
    with vms.session("vm1", f"{ACTIVATE} && python -c {shlex.quote(HOLD_THE_SLICE)}") as job:
        assert "holding\n" in job.stdout
        yield job


@pytest.fixture
def strangers_ray(vms):
    """All that tells a Ray node from other processes is its name."""
    with vms.session("vm2", "cp /bin/cat /tmp/raylet && echo $$ && exec /tmp/raylet") as stranger:
        stranger.remote_pid = stranger.stdout.readline().strip()
        yield stranger


def test_the_hosts_start_bare_and_see_nothing_of_the_driver_or_each_other(vms):
    vms.ssh("vm0", "touch /tmp/here ~/here")
    hidden = shlex.join([f"{REPOSITORY}/tpu_ray", str(vms.folder), "/tmp/here", f"{HOME}/here"])
    assert vms.ssh("vm1", f"ls -d {hidden} 2>/dev/null; command -v uv ray tpu-ray; true") == ""


def test_a_host_that_does_not_answer_is_named(vms):
    for where, name in ((HOSTS, "vm3"), (GCLOUD, "worker 3 (10.77.0.4)")):
        vms.laptop.ip("route add prohibit 10.77.0.4")
        output = tpu_ray(vms, "down", *where, expected=1)
        vms.laptop.ip("route del prohibit 10.77.0.4")
        assert f"host_missing: {name}: no answer" in output
        assert "connect to host 10.77.0.4" in output


def test_someone_elses_ray_is_neither_joined_nor_stopped(vms, strangers_ray):
    output = tpu_ray(vms, "up", *HOSTS, expected=1)
    assert "vm2: runs a Ray that `tpu-ray up` did not start" in output
    assert f"process {strangers_ray.remote_pid}" in output
    assert vms.on_all(RAYLET) == ["", "", strangers_ray.remote_pid, ""]


def test_a_requirement_that_cannot_be_met_is_reported_before_ray_starts(vms):
    (vms.folder / "wrong.txt").write_text("greeting>5")
    output = tpu_ray(vms, "up", *HOSTS, "--requirements", "wrong.txt", expected=1)
    assert "vm0: could not resolve the requirements" in output
    assert "greeting>5" in output


def test_a_missing_host_is_reported_and_later_joins_without_a_restart_of_the_others(one_host_short, first_up):
    assert "the v4-32 is incomplete: worker 3 missing" in one_host_short
    assert "Installed on vm3\nStarted Ray on vm3\n" in first_up


def test_every_host_gets_this_python_these_versions_and_the_requirements(vms, first_up):
    assert "Healthy: 4 hosts, 16 devices (emulated)" in first_up
    names = ["ray", "jax", "numpy", "greeting"]
    question = (
        "import importlib.metadata as m, mine, platform, tpu_ray;"
        f"print(platform.python_version(), *map(m.version, {names}), mine.word, tpu_ray.__file__)"
    )
    [answer] = set(vms.on_all(f"{ACTIVATE} && python -c {shlex.quote(question)}"))
    *versions, word, path = answer.split()
    assert versions == [platform.python_version(), *map(version, names[:3]), "1.0"]
    assert (word, path.startswith(f"{HOME}/.tpu-ray/")) == ("first", True)
    downloaded = [".tpu-ray/python/" in path for path in vms.on_all("readlink -f .tpu-ray/envs/jax/bin/python")]
    assert downloaded == [True, False, False, False]


def test_the_printed_commands_train_in_a_fresh_login(vms, first_up):
    login, *commands = re.search(r"Or on the pod:\n((?:  .*\n)+)", first_up)[1].splitlines()
    typed = "\n".join(commands) + " train.steps=3 train.eval_batches=1 model.num_layers=1 hydra.run.dir=run\n"
    done = vms.on_laptop("sh", "-c", login, stdin=typed)
    assert done.returncode == 0, done.stdout
    summary = json.loads(vms.ssh("vm0", "cat run/summary.json"))
    assert [summary[key] for key in ("status", "steps", "hosts", "devices")] == ["finished", 3, 4, 16]
    assert "the hosts share no folder" in done.stdout


def test_the_laptop_submits_through_a_tunnel_of_its_own(vms, first_up):
    (vms.folder / "job").mkdir()
    (vms.folder / "job/where.py").write_text("import mine, socket; print('on', socket.gethostname(), mine.word)")
    output = tpu_ray(vms, "submit", "--follow", "--slice", "v4-32", "job/where.py")
    assert sorted(re.findall(r"\] on (\w+) first", output)) == vms.names
    assert vms.ssh("vm0", "cat .tpu-ray/token") not in output
    [job] = json.loads(vms.ssh("vm0", ".tpu-ray/envs/jax/bin/tpu-ray jobs --json"))["jobs"]
    assert (job["state"], job["command"]) == ("succeeded", "--slice v4-32 job/where.py")


def test_a_script_gets_what_it_would_get_over_ssh(vms, first_up):
    (vms.folder / "surroundings").mkdir()
    (vms.folder / "surroundings/show.py").write_text(SHOW_SURROUNDINGS)
    output = tpu_ray(vms, "submit", "--follow", "--slice", "v4-32", "surroundings/show.py")
    seen = {found["host"]: found for found in map(json.loads, re.findall(r"\] (\{.*\})$", output, re.M))}
    assert sorted(seen) == vms.names
    for name, found in seen.items():
        expected = json.loads(vms.ssh(name, f"{ACTIVATE} && python -c {shlex.quote(SHOW_SURROUNDINGS)}"))
        assert {key for key in expected | found if expected.get(key) != found.get(key)} == NOT_AS_OVER_SSH


def test_the_dashboard_takes_the_printed_tunnel_and_token_and_nothing_less(vms, first_up):
    tunnel, show_token = first_up.splitlines()[-2:]
    token = vms.on_laptop("sh", "-c", show_token).stdout
    ask = """
import sys, time, requests
token = sys.stdin.read()
def status(host, **headers):
    try:
        return requests.get(f"http://{host}:8265/api/jobs/", headers=headers, proxies={"http": None}).status_code
    except requests.ConnectionError:
        return "closed"
while status("127.0.0.1") == "closed":
    time.sleep(0.1)
print(status("10.77.0.1"), status("127.0.0.1"), status("127.0.0.1", Authorization=f"Bearer {token}"))
"""
    script = f'{tunnel} </dev/null >/dev/null 2>&1 & timeout 60 "$0" -c "$1"; kill $!'
    assert vms.on_laptop("sh", "-c", script, sys.executable, ask, stdin=token).stdout.split() == [
        "closed",
        "401",
        "200",
    ]


def test_a_second_up_leaves_a_running_job_alone_even_if_there_is_an_update(vms, job):
    raylets = vms.on_all(RAYLET)
    again = tpu_ray(vms, "up", *GCLOUD, *REQUIREMENTS)
    assert "Nothing to install\nRay was running, and is left alone\nThe doctor is skipped" in again
    assert "  gcloud compute tpus tpu-vm ssh my-pod --zone=us-central2-b --project=my-project --worker=0\n" in again

    assert vms.on_laptop("scp", REQUIREMENTS[1], "mine-1.0-py3-none-any.whl", "vm0:").returncode == 0
    from_worker_0 = vms.ssh("vm0", f"{ACTIVATE} && tpu-ray up --hosts localhost,vm1,vm2,vm3 {shlex.join(REQUIREMENTS)}")
    assert "Nothing to install\nRay was running" in from_worker_0

    require(vms, "second")
    assert "slice_busy: the update must restart Ray" in tpu_ray(vms, "up", *HOSTS, *REQUIREMENTS, expected=1)
    assert vms.on_all(RAYLET) == raylets
    print(file=job.stdin, flush=True)
    assert f"{vms.names}\n" in job.stdout


def test_a_forced_update_reaches_every_host_and_the_token_stays_hidden(vms, first_up, job):
    require(vms, "second")
    token = vms.ssh("vm0", "cat .tpu-ray/token")
    raylet = vms.ssh("vm1", RAYLET)
    with ThreadPoolExecutor() as threads:
        forced = threads.submit(tpu_ray, vms, "up", *GCLOUD, *REQUIREMENTS, "--force")
        # Left to run, the job's driver and the new head would spin in Ray's attempts to reconnect.
        vms.ssh("vm1", f"tail --pid={raylet} -f /dev/null")
        job.communicate()
    output = forced.result()
    assert "Healthy: 4 hosts" in output
    assert vms.on_all(f"{ACTIVATE} && python -c 'import mine; print(mine.word)'") == ["second"] * 4
    assert [len(pids.split()) for pids in vms.on_all(RAYLET)] == [1] * 4

    assert vms.on_all("cat .tpu-ray/token") == [token] * 4
    assert vms.on_all("stat -c %a .tpu-ray .tpu-ray/token .tpu-ray/up.zip") == ["700\n600\n600"] * 4
    assert token not in first_up + output + json.dumps(vms.gcloud_calls())
    search = "grep -rlsFf .tpu-ray/token /proc/[0-9]*/cmdline /tmp --devices=skip || true"
    assert vms.on_all(search) == [""] * 4
    assert {call[3] for call in vms.gcloud_calls()} == {"describe", "scp", "ssh"}


def test_commands_find_the_cluster_and_its_token_without_activating(vms, first_up):
    status = json.loads(vms.ssh("vm2", ".tpu-ray/envs/jax/bin/tpu-ray status --json"))
    assert [(live["type"], live["state"]) for live in status["slices"]] == [("v4-32", "free")]


def test_down_undoes_up_and_nothing_else(vms, first_up, strangers_ray):
    assert "on vm0, vm1, vm2, vm3" in tpu_ray(vms, "down", *HOSTS)
    left = vms.on_all("pgrep -lf '[.]tpu-ray|ray[:]:|[r]aylet' || true")
    assert left == ["", "", f"{strangers_ray.remote_pid} raylet", ""]
    assert vms.on_all("ls -d .tpu-ray* /tmp/tpu-ray-up-* 2>/dev/null || true") == [""] * 4
    assert vms.ssh("vm0", "ls here") == "here"
    assert "nothing to undo" in tpu_ray(vms, "down", *GCLOUD)
    assert "No cluster is known here" in tpu_ray(vms, "jobs", expected=2)


def test_a_queued_resource_comes_up_whole_and_one_of_its_slices_can_run_alone(vms):
    addresses = [host.address for host in vms.hosts]
    vms.form_slices(resolve_slice("v4-16"), ["part-0", "part-1"])
    install_gcloud(vms.folder / "bin", *multislice("both", [addresses[:2], addresses[2:]], prefix="part"))
    vms.ssh("vm3", "echo CLOUD_TPU_TASK_ID=7 >> .ssh/environment")

    output = tpu_ray(vms, "up", "part-1", *ZONE)
    assert "Healthy: 2 slices, 4 hosts, 16 devices (emulated)" in output
    [warning] = re.findall(r"Warning: .*", output)
    assert warning.endswith("cleared for the runtime. (host 3 is worker 1 of part-1 at 10.77.0.4)")
    assert "tpu-ray submit --follow +slice=v4-16 num_slices=2\n" in output
    login = re.search(r"Or on the pod:\n(.*)", output)[1]
    assert vms.on_laptop("sh", "-c", login, stdin="hostname").stdout.split()[-1] == "vm0"

    # What JAX makes of each host's variables and metadata is how many hosts it would wait for, and where.
    (vms.folder / "alone").mkdir()
    (vms.folder / "alone/ask.py").write_text(
        "import socket\nfrom jax._src.clusters.cloud_tpu_cluster import GceTpuCluster as gce\n"
        "print(socket.gethostname(), gce.get_process_id(), 'of', gce.get_process_count(),"
        " gce.get_coordinator_address(9, '1'))"
    )
    output = tpu_ray(vms, "submit", "--follow", "--slice", "v4-16", "alone/ask.py")
    assert sorted(re.findall(r"vm\d \d of .*", output)) in (
        ["vm0 0 of 2 10.77.0.1:1", "vm1 1 of 2 10.77.0.1:1"],
        ["vm2 0 of 2 10.77.0.3:1", "vm3 1 of 2 10.77.0.3:1"],
    )
    assert "MEGASCALE" not in output

    assert "worker 1 of part-0 (10.77.0.2), worker 0 of part-1" in tpu_ray(vms, "down", "both", *ZONE)
    assert vms.on_all(f"{RAYLET}; ls -d .tpu-ray* 2>/dev/null; true") == [""] * 4
    assert "No cluster is known here" in tpu_ray(vms, "jobs", expected=2)
