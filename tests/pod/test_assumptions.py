"""The command that a pod's owner runs to check what tpu_ray assumes."""

import json
import re

from tests.standins.gcs import fake_gcs
from tpu_ray.assumptions.judgements import JUDGEMENTS


def test_on_the_emulator_every_trial_runs_and_nothing_is_claimed_for_a_tpu(user, two_v4_16):
    # As long as a large slice's list of hosts, so that it reaches the driver as that would.
    flags = "_".join(f"flag{number}" for number in range(200))
    where = ("+slice=v4-16", f"cluster={two_v4_16}", f"+runtime.env.LIBTPU_INIT_ARGS={flags}")
    with fake_gcs() as gcs:
        bucket = (
            "checkpoint.dir=gs://bucket/run",
            *(f"+runtime.env.{name}={value}" for name, value in gcs.env.items()),
        )
        run = user.pipeline(*where, *bucket, "num_slices=2", "pipeline=assumptions").finish()
        assert not gcs.objects
    lines = dict(re.findall(r"^(\w+) +(holds|does not hold|not checked) ", run.stdout, re.M))
    assert list(lines) == [judgement.__name__ for judgement in JUDGEMENTS]
    assert {name for name, result in lines.items() if result == "holds"} == {
        *("identity", "variables", "pci", "device_files", "ray_resources", "ray_labels", "open_ports"),
        *("forked_runtime", "devices", "whole_slice", "process_index", "collective", "isolated"),
        *("same_bits", "dead_peer", "restart", "serialized_step", "mesh", "snapshot", "resizing", "bucket"),
    }
    assert "emulated, so the result proves nothing about a TPU" in run.stdout
    record = json.loads((run.folder / "assumptions.json").read_text())
    assert (record["version"], record["emulated"], record["failures"]) == (1, True, {})
    assert {each["assumption"]: each["result"] for each in record["assumptions"]} == lines
    assert not [each for each in record["assumptions"] if "an earlier step failed" in each["detail"]]
    # First, after the kill, twice as a script, with one slice, with two again, and isolated.
    assert len(run.events("runtime_started")) == 4 + 4 + 2 * 4 + 2 + 4 + 4
    assert flags in (run.folder / "variables.txt").read_text()
