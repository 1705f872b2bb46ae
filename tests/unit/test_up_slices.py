"""`up`, `down` and `submit` with several slices, on hosts whose answers are scripted."""

import json
import shlex
import sys

import pytest
from typer.testing import CliRunner

from tests.standins.gcloud import install_gcloud, multislice, node
from tpu_ray.cli.main import app
from tpu_ray.deploy.gcloud import Gcloud
from tpu_ray.deploy.pod_options import last_pod

SLICES = [["10.77.0.1", "10.77.0.2"], ["10.77.1.1", "10.77.1.2"]]
EVERY_HOST = [address for addresses in SLICES for address in addresses]
ZONE = ("--zone", "us-central2-b")
HOST = """
import json, re, sys
from pathlib import Path
folder, words = Path(__file__).parent, " ".join(sys.argv[1:])
address, script = re.search(r"10(\\.\\d+){3}", words)[0], json.loads((folder / "script.json").read_text())
if address in script["silent"]:
    sys.exit(f"ssh: connect to host {address} port 22: Connection timed out")
if sys.argv[0].endswith("ssh"):
    step = re.search(r"python3 -I \\S+ ([\\w -]+)", words)[1]
    with (folder / "steps").open("a") as steps:
        print(address, step, file=steps)
    reply = {"changed": True, "cluster": None, "address": address, "reached_at": address}
    sys.stdout.write(f"tpu-ray-reply {json.dumps(reply | script.get(step.split()[0], {}))}\\n")
"""


def live(name, addresses, **changes):
    workers = {address: worker for worker, address in enumerate(addresses)}
    return {"name": name, "type": "v4-16", "topology": "2x2x2", "state": "free", "workers": workers} | changes


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The whole PATH, so that the real ssh and gcloud are out of reach."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for program in ("ssh", "scp"):
        (tmp_path / program).write_text(f"#!{sys.executable} -IS\n{HOST}")
        (tmp_path / program).chmod(0o755)
    install_gcloud(tmp_path, *multislice("both", SLICES))
    script(tmp_path)
    return tmp_path


def script(folder, silent=(), **second_slice):
    slices = [live("both-0", SLICES[0]), live("both-1", SLICES[1], **second_slice)]
    replies = {
        "plan": {"token": "", "would_end": [], "plan": {"lock": "", "framework": "jax", "python": "3.11"}},
        "wait": {"addresses": EVERY_HOST, "slices": slices},
        "doctor": {"findings": [], "hosts": 4, "devices": 16, "emulated": False},
    }
    (folder / "script.json").write_text(json.dumps({"silent": silent, **replies}))


def run(*arguments, expected=0):
    done = CliRunner().invoke(app, arguments)
    assert done.exit_code == expected, done.output
    return done.output


def steps(folder, word):
    return sorted(line for line in (folder / "steps").read_text().splitlines() if line.split()[1] == word)


@pytest.mark.parametrize(
    ("name", "made", "nodes"),
    [
        ("both", {}, ["both-0", "both-1"]),
        ("ann@both-1", {}, ["ann@both-0", "ann@both-1"]),
        ("both", {"lists_nodes": False}, ["both-0", "both-1"]),
        ("part-1", {"lists_nodes": False, "prefix": "part"}, ["part-0", "part-1"]),
    ],
)
def test_a_dry_run_has_every_node_of_the_resource_whichever_is_named(folder, name, made, nodes):
    calls = install_gcloud(folder, *multislice("both", SLICES, **made))
    commands = [shlex.split(line) for line in run("up", name, *ZONE, "--dry-run").splitlines() if line[0] != "#"]
    assert [words[5] for words in commands if words[-1].endswith(" join")] == nodes
    assert [words[5] for words in commands if words[-1].endswith(" lead")] == nodes[:1]
    assert {words[6] for words in commands if words[4] == "scp"} == {f"{own}:.tpu-ray.zip" for own in nodes}
    assert {call[3] for call in calls()} == {"describe"}


def test_a_dry_run_says_when_it_could_not_look_the_name_up(folder):
    output = run("down", "later", *ZONE, "--dry-run")
    assert "# Nor is there a queued resource of that name.\n" in output
    assert "\ngcloud compute tpus tpu-vm ssh later " in output


def test_the_only_node_of_a_queued_resource_needs_no_look_at_it(folder):
    calls = install_gcloud(folder, node("solo", SLICES[0], queuedResource="projects/p/locations/z/queuedResources/q"))
    assert "on worker 0 (10.77.0.1), worker 1 (10.77.0.2)." in run("down", "solo", *ZONE)
    assert {call[2] for call in calls()} == {"tpu-vm"}


@pytest.mark.parametrize(
    ("state", "complaint", "fix"),
    [
        ("WAITING_FOR_RESOURCES", "host_missing", "Wait until it is ACTIVE"),
        ("SUSPENDED", "preempted", "Make a new one"),
    ],
)
def test_a_resource_that_is_not_active_is_only_described(folder, state, complaint, fix):
    calls = install_gcloud(folder, *multislice("both", SLICES, state=state))
    assert f"{complaint}: the queued resource both is {state}\n  Fix: {fix}" in run("up", "both", *ZONE, expected=1)
    assert {call[3] for call in calls()} == {"describe"}


def test_the_head_stays_in_reach_while_another_slice_is_away(folder):
    assert "num_slices=2" in run("up", "both", *ZONE)
    resource, first, second = multislice("both", SLICES)
    install_gcloud(folder, resource, first, second | {"state": "REPAIRING"})
    assert "the TPU both-1 is REPAIRING" in run("up", "both", *ZONE, expected=1)
    (hosts := last_pod().transport()).connect(head_only=True)
    assert hosts.login() == "gcloud compute tpus tpu-vm ssh both-0 --zone=us-central2-b --worker=0"


def test_the_first_node_leads_however_many_there_are(folder):
    resource, *nodes = multislice("many", [[f"10.77.{index}.1"] for index in range(11)])
    resource["tpu"]["nodeSpec"].reverse()
    install_gcloud(folder, resource, *nodes)
    (hosts := Gcloud("many-10", "z", None, 60)).connect()
    assert hosts.names == [f"worker 0 of many-{index} (10.77.{index}.1)" for index in range(11)]


def test_a_silent_worker_is_named_with_its_slice_and_no_slice_runs_the_step(folder):
    script(folder, silent=["10.77.1.2"])
    assert "host_missing: worker 1 of both-1 (10.77.1.2): no answer" in run("up", "both", *ZONE, expected=1)
    assert not (folder / "steps").exists()


@pytest.mark.parametrize(
    ("second_slice", "doctors", "overrides", "said"),
    [
        ({}, ["v4-16 2"], "+slice=v4-16 num_slices=2", "Healthy: 2 slices"),
        ({"state": "busy", "detail": "held by ann"}, ["v4-16 1"], "+slice=v4-16 num_slices=2", "both-1 is held by ann"),
        ({"type": "v5p-16"}, ["v4-16 1", "v5p-16 1"], "+slice=v4-16", "The v5p-16 is whole"),
    ],
)
def test_the_doctor_takes_the_free_slices_of_a_type_together(folder, second_slice, doctors, overrides, said):
    script(folder, **second_slice)
    output = run("up", "--hosts", ",".join(EVERY_HOST))
    assert steps(folder, "join") == [f"{address} join" for address in EVERY_HOST]
    assert steps(folder, "doctor") == [f"10.77.0.1 doctor {words}" for words in doctors]
    assert said in output
    assert f"submit --follow {overrides}\n" in output
    assert f"python -m pipelines.run {overrides}\n" in output


def test_an_incomplete_slice_is_named(folder):
    script(folder, state="incomplete", detail="worker 1 doubled")
    assert "both-1 (v4-16) is incomplete: worker 1 doubled" in run("up", "--hosts", ",".join(EVERY_HOST), expected=1)
