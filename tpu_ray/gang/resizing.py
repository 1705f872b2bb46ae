"""Changes which slices a gang holds, and how many."""

import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from ray.exceptions import RayError

from tpu_ray.core.errors import GangError
from tpu_ray.gang.controller import GangController

_POLL_S = 1


class Resizer:
    """Knows the numbers of slices that a run can use, and takes the gang to the largest that can be had."""

    def __init__(self, gang: GangController) -> None:
        self.sizes = list(gang.sizes)
        self.newcomers: list[int] = []
        """The slices that were added to a run that was going well, until it goes on with them."""
        self.can_grow = False
        """Enough slices have been free for long enough. It is set while `watching`."""
        self._gang, self._size = gang, gang.spec.num_slices
        self._ruled_out: dict[int, str] = {}

    @property
    def is_short(self) -> bool:
        return self._gang.spec.num_slices < self.sizes[-1]

    def rule_out(self, sizes: Iterable[int], why: str) -> None:
        """The full size always stays."""
        self._ruled_out = dict.fromkeys(sizes, why) | self._ruled_out
        self.sizes = [*(size for size in self.sizes[:-1] if size not in self._ruled_out), self.sizes[-1]]

    def resize(self, leaving: Collection[int] = ()) -> bool:
        """Gives up these slices, by index, and takes others. False if nothing has changed, and so the runtimes live."""
        gang = self._gang
        before, kept = gang.hosts, gang.spec.num_slices - len(leaving)
        enough = max((size for size in self.sizes if size <= kept), default=0)
        must_wait = not enough and kept + self.count_free() < self.sizes[0]
        if must_wait and not gang.is_elastic:  # Two jobs that each held half would wait for each other.
            leaving, kept = range(gang.spec.num_slices), 0
        gang.set_aside(leaving)
        if must_wait:
            gang.release_leaving()
            if kept in self._ruled_out:
                gang.observer.status(f"The run can't go on with {self._of_all(kept)}: {self._ruled_out[kept]}")
        try:
            gang.add_slices([size - kept for size in self.sizes if size > kept] + [0] * bool(enough), replacing=True)
        except GangError:
            if gang.holds_slice and gang.spec.num_slices < self.sizes[0]:  # The wait has run out.
                gang.release()
            raise
        finally:
            self.newcomers = list(range(kept, gang.spec.num_slices)) if enough and not leaving else []
        if gang.spec.num_slices not in self.sizes:
            gang.set_aside(range(enough, gang.spec.num_slices))
        return gang.hosts is not before

    def announce(self) -> None:
        """Once the run goes on, so that a size that it could not use is never reported."""
        gang, before = self._gang, self._size
        self._size, self.newcomers = gang.spec.num_slices, []
        if self._size != before:
            gang.observer.status(f"Going on with {self._of_all(self._size)}")
            gang.observer.event("resized", num_slices=self._size, previous=before)

    def count_free(self) -> int:
        gang = self._gang
        return gang.provider.count_free(gang.spec.shape, gang.nodes_to_avoid())

    @contextmanager
    def watching(self, steady_s: float) -> Iterator[None]:
        """Looks for further slices from a thread of its own, so that no step waits for Ray's answer."""
        done = threading.Event()
        if self.is_short:
            threading.Thread(target=self._watch, args=[steady_s, done], name="tpu-ray-slices", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self.can_grow = False

    def _watch(self, steady_s: float, done: threading.Event) -> None:
        gang, free_since, steady = self._gang, dict[tuple[str, ...], float](), False
        held, like = gang.spec.num_slices, gang.slices[0].shape
        needed = min(size for size in self.sizes if size > held) - held
        with suppress(RayError), gang.provider.looking_for(like, self.sizes[-1] - held) as look:
            while not done.is_set():
                with suppress(RayError):
                    found = [tuple(node.node_id for node in live.members) for live in look(gang.nodes_to_avoid())]
                    now = gang.clock.now()
                    free_since = {nodes: free_since.get(nodes, now) for nodes in found}
                    if steady := sum(now - since >= steady_s for since in free_since.values()) >= needed:
                        break
                done.wait(_POLL_S)
        # Only now, since the request to an autoscaler may have been holding them.
        if steady and not done.is_set():
            self.can_grow = True

    def _of_all(self, size: int) -> str:
        return f"{size} of {self.sizes[-1]} slices"
