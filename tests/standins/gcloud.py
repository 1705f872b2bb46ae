"""Stands in for `gcloud compute tpus`: records its arguments, and does ssh and scp with the plain programs."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

_PARENT = "projects/my-project/locations/us-central2-b"


def node(name, addresses, state="READY", **fields):
    """A node of the TPU API, v2. Its JSON leaves out an empty list."""
    endpoints = [{"ipAddress": address, "port": 8470} for address in addresses]
    found = {"name": f"{_PARENT}/nodes/{name}", "apiVersion": "V2", "state": state, **fields}
    return found | ({"networkEndpoints": endpoints} if endpoints else {})


def multislice(name, slices, prefix=None, state="ACTIVE", lists_nodes=True):
    """What `queued-resources create --node-count` makes. `slices` has each one's addresses."""
    names = [f"{prefix or name}-{index}" for index in range(len(slices))]
    asked = {"multisliceParams": {"nodeCount": len(slices)} | ({"nodeIdPrefix": prefix} if prefix else {})}
    specs = [{"nodeId": own} for own in names] if lists_nodes else [asked]
    resource = {
        "name": f"{_PARENT}/queuedResources/{name}",
        "state": {"state": state},
        "tpu": {"nodeSpec": [{"parent": _PARENT, **spec} for spec in specs]},
    }
    fields = {"multisliceNode": True, "queuedResource": resource["name"]}
    nodes = [node(own, addresses, **fields) for own, addresses in zip(names, slices, strict=True)]
    return [resource, *(nodes if state == "ACTIVE" else [])]


def install_gcloud(folder, *resources):
    """Puts `gcloud` in the folder. Gives a function that reads the calls so far."""
    folder.mkdir(exist_ok=True)
    (folder / "zone.json").write_text(json.dumps({found["name"]: found for found in resources}))
    (folder / "calls").write_text("")
    (folder / "gcloud").write_text(f"#!{sys.executable} -I\n{Path(__file__).read_text()}")
    (folder / "gcloud").chmod(0o755)
    return lambda: [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


def main():
    folder = Path(__file__).parent
    with (folder / "calls").open("a") as calls:
        print(json.dumps(sys.argv[1:]), file=calls)
    assert sys.argv[1:3] == ["compute", "tpus"]
    kind, *words = sys.argv[3:]
    end = [*words, "--"].index("--")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("verb", choices=["describe", "ssh", "scp"] if kind == "tpu-vm" else ["describe"])
    parser.add_argument("operands", nargs="+")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--quiet", action="store_true")
    for option in ("--project", "--format", "--command", "--worker"):
        parser.add_argument(option)
    for option in ("--ssh-flag", "--scp-flag"):
        parser.add_argument(option, action="append", default=[])
    given = parser.parse_args(words[:end])

    def fail(message):
        sys.exit(f"ERROR: (gcloud.compute.tpus.{kind}.{given.verb}) {message}")

    name, _, path = given.operands[-1].partition(":")
    user, at, name = ("", "", name) if given.verb == "describe" else name.rpartition("@")
    name = f"{_PARENT}/{ {'tpu-vm': 'nodes', 'queued-resources': 'queuedResources'}[kind] }/{name}"
    if not (found := json.loads((folder / "zone.json").read_text()).get(name)):
        fail(f"NOT_FOUND: Resource '{name}' was not found")
    if given.verb == "describe":
        assert given.format == "json"
        print(json.dumps(found))
        return
    if found["state"] in ("STOPPED", "STOPPING", "DELETING", "HIDDEN", "PREEMPTED", "TERMINATED"):
        fail(f"The TPU is {found['state']}")
    addresses = [user + at + endpoint["ipAddress"] for endpoint in found["networkEndpoints"]]
    addresses = addresses if given.worker == "all" else [addresses[int(given.worker or 0)]]
    if given.verb == "ssh" and len(addresses) > 1 and not given.command:
        fail("Several workers need --command")
    # As with the real one, all workers run at once and share this process's input and output.
    workers = [
        subprocess.Popen(
            ["scp", *given.scp_flag, given.operands[0], f"{address}:{path}"]
            if given.verb == "scp"
            else ["ssh", "-T", *given.ssh_flag, address, *words[end + 1 :], *filter(None, [given.command])]
        )
        for address in addresses
    ]
    sys.exit(max([worker.wait() for worker in workers]))


if __name__ == "__main__":
    main()
