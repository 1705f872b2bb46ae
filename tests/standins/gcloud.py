"""Stands in for `gcloud compute tpus tpu-vm`: records its arguments, and does ssh and scp with the plain programs."""

import argparse
import json
import subprocess
import sys
from pathlib import Path


def install_gcloud(folder, addresses, state="READY"):
    """Puts `gcloud` in the folder. Gives a function that reads the calls so far."""
    folder.mkdir(exist_ok=True)
    tpu = {"state": state, "networkEndpoints": [{"ipAddress": address, "port": 8470} for address in addresses]}
    (folder / "tpu.json").write_text(json.dumps(tpu))
    (folder / "calls").write_text("")
    (folder / "gcloud").write_text(f"#!{sys.executable} -I\n{Path(__file__).read_text()}")
    (folder / "gcloud").chmod(0o755)
    return lambda: [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


def main():
    folder = Path(__file__).parent
    with (folder / "calls").open("a") as calls:
        print(json.dumps(sys.argv[1:]), file=calls)
    assert sys.argv[1:4] == ["compute", "tpus", "tpu-vm"]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("verb", choices=["describe", "ssh", "scp"])
    parser.add_argument("operands", nargs="+")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--quiet", action="store_true")
    for option in ("--project", "--format", "--command", "--worker"):
        parser.add_argument(option)
    for option in ("--ssh-flag", "--scp-flag"):
        parser.add_argument(option, action="append", default=[])
    given = parser.parse_args(sys.argv[4:])
    name, _, path = given.operands[-1].partition(":")
    if name != "my-pod":
        sys.exit(f"ERROR: (gcloud.compute.tpus.tpu-vm.{given.verb}) NOT_FOUND: Resource '{name}' was not found")
    tpu = json.loads((folder / "tpu.json").read_text())
    if given.verb == "describe":
        print(json.dumps(tpu))
        return
    addresses = [endpoint["ipAddress"] for endpoint in tpu["networkEndpoints"]]
    # As with the real one, all workers run at once and share this process's input and output.
    workers = [
        subprocess.Popen(
            ["scp", *given.scp_flag, given.operands[0], f"{address}:{path}"]
            if given.verb == "scp"
            else ["ssh", "-T", *given.ssh_flag, address, *filter(None, [given.command])]
        )
        for address in (addresses if given.worker == "all" else [addresses[int(given.worker or 0)]])
    ]
    sys.exit(max([worker.wait() for worker in workers]))


if __name__ == "__main__":
    main()
