"""The slices that a cluster's nodes add up to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tpu_ray.core.errors import InputError
from tpu_ray.slices.shape import SliceShape, resolve_slice

SLICE_LABEL = "ray.io/tpu-slice-name"
WORKER_LABEL = "ray.io/tpu-worker-id"
POD_TYPE_LABEL = "ray.io/tpu-pod-type"
TOPOLOGY_LABEL = "ray.io/tpu-topology"
EMULATED_LABEL = "tpu-ray/emulated"


def head_resource(shape: SliceShape) -> str:
    """Worker 0 has one. Holding it is how Ray Train and Serve mark a slice as taken."""
    return f"TPU-{shape.pod_type}-head"


@dataclass(frozen=True)
class TpuNode:
    """A Ray node that carries a TPU host's labels."""

    node_id: str
    address: str
    raylet_port: int
    labels: Mapping[str, str]
    resources: Mapping[str, float]
    held_by: str | None = None
    leaving: bool = False
    """Draining, or known to be lost although Ray has not noticed yet."""

    @property
    def worker_id(self) -> int | None:
        label = self.labels.get(WORKER_LABEL, "")
        return int(label) if label.isdecimal() else None


@dataclass(frozen=True)
class LiveSlice:
    """A slice as the cluster has it now, which may be incomplete or busy."""

    name: str
    shape: SliceShape
    nodes: list[TpuNode]
    """By worker id."""

    @cached_property
    def emulated(self) -> bool:
        return all(EMULATED_LABEL in node.labels for node in self.nodes)

    @cached_property
    def missing(self) -> list[int]:
        return sorted(set(range(self.shape.hosts)) - {node.worker_id for node in self.nodes if not node.leaving})

    @cached_property
    def doubled(self) -> list[int]:
        counts = Counter(node.worker_id for node in self.nodes if not node.leaving)
        return sorted(worker for worker, count in counts.items() if worker is not None and count > 1)

    @cached_property
    def holders(self) -> list[str]:
        return sorted({node.held_by for node in self.nodes if node.held_by})

    @cached_property
    def members(self) -> list[TpuNode]:
        return [node for node in self.nodes if not node.leaving]

    @cached_property
    def state(self) -> Literal["free", "busy", "incomplete"]:
        if self.missing or len(self.members) != self.shape.hosts:
            return "incomplete"
        return "busy" if self.holders else "free"


def group_into_slices(nodes: Iterable[TpuNode]) -> list[LiveSlice]:
    """Nodes whose labels name no slice are left out."""
    groups: dict[tuple[str, SliceShape], list[TpuNode]] = defaultdict(list)
    for node in nodes:
        try:
            groups[node.labels[SLICE_LABEL], resolve_slice(node.labels[POD_TYPE_LABEL])].append(node)
        except (KeyError, InputError):
            continue
    slices = []
    for (name, shape), members in groups.items():
        members.sort(key=lambda node: node.worker_id or 0)
        chips = max(int(node.resources.get("TPU", 0)) for node in members)
        slices.append(LiveSlice(name, shape.as_seen(members[0].labels.get(TOPOLOGY_LABEL), chips), members))
    return sorted(slices, key=lambda live: live.name)
