"""Run on the head, in the new environment: waits for the hosts, and prints what the cluster has."""

import json
import sys
import time

import ray

from tpu_ray.cluster.connection import connected
from tpu_ray.cluster.survey import survey
from tpu_ray.deploy.remote.node import NODES_MARK
from tpu_ray.diagnosis.availability import describe

# Long enough for Ray to notice that a node which has been replaced is dead.
_JOIN_TIMEOUT_S = 120


def _await_nodes(hosts: int) -> list[str]:
    deadline = time.monotonic() + _JOIN_TIMEOUT_S
    while True:
        addresses = [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]]
        if not hosts or hosts <= len(set(addresses)) == len(addresses) or time.monotonic() > deadline:
            return addresses
        time.sleep(0.5)


def main() -> None:
    with connected(sys.argv[1]):
        addresses = _await_nodes(int(sys.argv[2]))
        slices = [
            {
                "name": live.name,
                "type": live.shape.name,
                "topology": live.shape.topology_name,
                "state": live.state,
                "detail": describe(live),
                "held_by": live.holders,
                "workers": {node.address: node.worker_id for node in live.nodes},
            }
            for live in survey()
        ]
    print(f"\n{NODES_MARK}{json.dumps({'addresses': addresses, 'slices': slices})}")


if __name__ == "__main__":
    main()
