"""A gang as a notebook shows it. It asks no host, so it is safe while a call is running."""

from tpu_ray.gang.crew import Crew
from tpu_ray.markup import table

_MOST_HOSTS = 16


def gang_line(crew: Crew) -> str:
    spec = crew.spec
    if not crew.holds_slice:
        return f"Gang on {spec.shape.name}: released"
    count = f"{spec.num_slices} x " if spec.num_slices > 1 else ""
    emulated = " (emulated)" if crew.slices[0].emulated else ""
    hosts = len(crew.hosts.nodes)
    parts = f"{hosts} host{'s' * (hosts > 1)}, {spec.num_devices} device{'s' * (spec.num_devices > 1)}"
    return f"Gang on {count}{spec.shape.name}{emulated}: {parts}, {spec.framework or 'no framework'}, {_state(crew)}"


def gang_html(crew: Crew) -> str:
    hosts = [(live, node) for live in crew.slices for node in live.members] if crew.holds_slice else []
    rows = [
        [str(rank), live.name, str(node.worker_id), node.address, f"{node.resources['TPU']:g}"]
        for rank, (live, node) in enumerate(hosts[:_MOST_HOSTS])
    ]
    notes = [f"The first {len(rows)} of {len(hosts)} hosts are shown."] if len(rows) < len(hosts) else []
    return table(gang_line(crew), rows, ["host", "slice", "worker id", "address", "chips"] if rows else [], notes)


def _state(crew: Crew) -> str:
    if crew.monitor is None:
        return "stopped. Call restart()"
    if failure := crew.monitor.failure:
        return f"stopped: {failure.diagnosis.summary}. Call restart()"
    return "running"
