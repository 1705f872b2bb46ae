"""Asks Ray's autoscaler for slices, with a placement group that waits for them."""

import time
from collections.abc import Callable
from enum import Enum

from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from tpu_ray.cluster import ray_internals
from tpu_ray.cluster.survey import holder_name
from tpu_ray.slices.inventory import POD_TYPE_LABEL, SLICE_LABEL, WORKER_LABEL, LiveSlice, head_resource
from tpu_ray.slices.shape import SliceShape

_STATUS_EVERY_S = 1
# A node is no longer pending a while before it has joined.
_JOINING_S = 60
_RELEASE_S, _POLL_S = 2, 0.05
# Bundles of this size fit a v5e-8 of one VM as well as one of two.
_CHIPS_PER_BUNDLE = 4

Bundles = list[tuple[dict[str, float], dict[str, str]]]
"""The resources and the label selector of each."""


class Answer(Enum):
    """Each value ends a sentence about the wait."""

    NO_AUTOSCALER = ""
    ASKED = "; the autoscaler has been asked for one"
    LAUNCHING = "; the autoscaler has been asked for one, and is adding nodes"
    REFUSED = "; the autoscaler has no group that may add one"


def _heads(shape: SliceShape) -> Bundles:
    """For autoscalers to which one node is a slice: version 1 on KubeRay, and both under `ray up`."""
    return [({head_resource(shape): 1}, {})]


def _hosts(shape: SliceShape) -> Bundles:
    """On KubeRay, version 2 divides the nodes that it wants by a slice's hosts and rounds down, so a head gets none."""
    chips = min(shape.chips, _CHIPS_PER_BUNDLE)
    others: Bundles = [({"TPU": chips}, {})] * (shape.chips // chips - 1)
    return [({"TPU": chips, head_resource(shape): 1}, {}), *others]


def _labelled_hosts(shape: SliceShape) -> Bundles:
    """Only the label tells one group's hosts from another's. A group that is labelled worker 0 makes whole slices."""
    head, *others = (resources for resources, _ in _hosts(shape))
    own = {POD_TYPE_LABEL: shape.pod_type}
    if shape.hosts == 1:
        return [(resources, own) for resources in (head, *others)]
    # With fewer constraints than the others, the head would be placed last, find its node taken and get a second one.
    return [(head, own | {WORKER_LABEL: "!1"}), *((other, own | {WORKER_LABEL: "!0"}) for other in others)]


class SliceRequest:
    """Standing demand for slices of one type. Where there is no autoscaler, it does nothing."""

    def __init__(self, shape: SliceShape) -> None:
        self.group: PlacementGroup | None = None
        self.answer = Answer.NO_AUTOSCALER
        self._shape = shape
        self._forms: list[Callable[[SliceShape], Bundles]] = []
        self._asked: Bundles = []
        self._due = self._launch_seen = self.launch_began = 0.0

    def update(self, count: int, slices: list[LiveSlice], like: SliceShape | None) -> None:
        """`count` includes the slices that are free already, which the autoscaler would otherwise remove as idle."""
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _STATUS_EVERY_S
        if not (status := ray_internals.autoscaler_status(head_resource(self._shape))):
            return
        if not self._forms:
            unlabelled = _hosts if ray_internals.on_kuberay() else _heads
            self._forms, self.answer = [_labelled_hosts, unlabelled] if status.is_v2 else [_heads], Answer.ASKED
        if self.group and self.group.id.hex() in status.refused_groups:
            self.answer = Answer.ASKED if self._forms[1:] else Answer.REFUSED
            self._forms = self._forms[1:] or self._forms
        elif status.launching:
            if self.answer is not Answer.LAUNCHING:
                self.answer, self.launch_began = Answer.LAUNCHING, time.monotonic()
            self._launch_seen = time.monotonic()
        elif self.answer is Answer.LAUNCHING and time.monotonic() - self._launch_seen > _JOINING_S:
            self.answer = Answer.ASKED  # Those nodes were for another job.
        # Landing on a busy slice as it comes free would take it from a driver that is about to reserve it.
        unusable = ",".join(live.name for live in slices if not self._could_use(live, like))
        apart = {SLICE_LABEL: f"!in({unusable})"} if unusable else {}
        wanted = [(resources, selector | apart) for resources, selector in self._forms[0](self._shape)] * count
        if wanted != self._asked:
            self.withdraw()
            bundles, selectors = (list(part) for part in zip(*wanted, strict=True))
            self.group = placement_group(bundles, "PACK", holder_name(), bundle_label_selector=selectors)
            self._asked = wanted

    def withdraw(self) -> None:
        """Waits until Ray counts what the request had landed on as free, so that it does not look busy."""
        group, self.group, self._asked = self.group, None, []
        if not group:
            return
        remove_placement_group(group)
        deadline = time.monotonic() + _RELEASE_S
        while time.monotonic() < deadline and any(
            name.endswith(group.id.hex()) for free in ray_internals.free_resources_by_node().values() for name in free
        ):
            time.sleep(_POLL_S)

    def _could_use(self, live: LiveSlice, like: SliceShape | None) -> bool:
        fits = live.shape.name == self._shape.name and like in (None, live.shape)
        return fits and not live.holders and not any(node.leaving for node in live.nodes)
