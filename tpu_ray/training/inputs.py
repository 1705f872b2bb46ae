"""The hosts' input as the driver sees it: who has which rows, where each stands, and whether batches repeat."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tpu_ray.core.errors import GangError, InputError
from tpu_ray.core.settings import setting
from tpu_ray.core.text import ranges
from tpu_ray.diagnosis.agreement import diagnose_repeated_batch, diagnose_shared_rows
from tpu_ray.gang.calls import per_host
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.worker_group import WorkerGroup
from tpu_ray.training.loader import Position
from tpu_ray.training.worker import TrainWorker, WorkerFacts

# After a save, or the start. A loader that can't repeat itself shows that at once.
_STEPS_REMEMBERED = 100


def _shards(names: Iterable[str]) -> dict[str, int]:
    """The number of rows in each of these, such as '0-1, 6, 15', in the order of their shard indices."""
    runs = {name: [[int(end) for end in run.split("-")] for run in name.split(",")] for name in names}
    return {name: sum(run[-1] - run[0] + 1 for run in runs[name]) for name in sorted(runs, key=runs.__getitem__)}


class InputTracker:
    """All is kept by rows and not by rank, since a host may have other rows after a restart.

    An iterator's state goes with its shard index, since the rows of a shard depend on how the slice is wired.
    """

    def __init__(self, gang: GangController, batch_size: int) -> None:
        self._gang, self._batch_size = gang, batch_size
        self._workers: WorkerGroup
        self._rows: list[str] = []
        self._iterates = self._warned = False
        self._digests: dict[int, dict[str, int]] = {}
        self._remember_until = _STEPS_REMEMBERED

    def open(self, workers: WorkerGroup, facts: Sequence[WorkerFacts]) -> None:
        shards = sorted({host.rows for host in facts})
        self._workers, self._iterates = workers, facts[0].iterates
        self._rows = [ranges(host.rows, most=len(host.rows)) for host in facts]
        if self._iterates and sum(map(len, shards)) != self._batch_size:
            raise InputError(
                f"With this {setting('mesh')}, hosts share only some of their rows, so no iterator can be theirs. "
                "Choose another mesh, or use `batch(rows)`."
            )
        workers.run(TrainWorker.open_input, per_host([shards.index(host.rows) for host in facts]), len(shards))

    def position(self, step: int) -> dict[str, Any]:
        """For the checkpoint or snapshot of this step."""
        return self.describe(step, self._workers.watched(TrainWorker.input_position).result())

    def describe(self, step: int, positions: Sequence[Position]) -> dict[str, Any]:
        """The same, from what the hosts have already sent."""
        self._digests = {own: digests for own, digests in self._digests.items() if own > self._saved_before(step)}
        self._remember_until = step + _STEPS_REMEMBERED
        by_rows = {
            rows: {"digest": own.digest, "state": own.iterator_state and b64encode(own.iterator_state).decode()}
            for rows, own in zip(self._rows, positions, strict=True)
        }
        return {"hosts": len(self._rows), "iterator": self._iterates, "rows": by_rows}

    def require_resumable(self, saved: Mapping[str, Any] | None) -> None:
        if not self._iterates:
            return
        anew = f"To start a new run from its weights, use {setting('init_from')}."
        if not (saved and saved["iterator"]):
            raise InputError(f"The checkpoint has no state for batch_iterator, which would repeat data. {anew}")
        if saved["hosts"] != len(self._rows):
            raise InputError(
                f"The checkpoint has the state of batch_iterator on each of {saved['hosts']} host(s), and that can't "
                f"be dealt out to {len(self._rows)}: data would be repeated or skipped. "
                f"Resume on {saved['hosts']} host(s). {anew}"
            )
        then, now = (list(_shards(rows).values()) for rows in (saved["rows"], self._rows))
        if then != now:
            raise InputError(
                "The checkpoint has the state of batch_iterator for other rows than the hosts have now "
                f"({len(then)} shard(s) of {ranges(then)} rows, against {len(now)} of {ranges(now)}): "
                f"data would be repeated or skipped. Resume with the {setting('mesh')} that it had. {anew}"
            )

    def seek(self, step: int, saved: Mapping[str, Any] | None, *, same_data: bool) -> None:
        """Has the hosts go on after a restored step, or after step 0. Released checkpoints have no `saved`."""
        if not same_data:
            self._digests.clear()
        self._remember_until = step + _STEPS_REMEMBERED
        by_rows = saved["rows"] if saved and saved["iterator"] == self._iterates else {}
        if self._iterates:
            by_rows = {now: by_rows[then] for now, then in zip(_shards(self._rows), _shards(by_rows), strict=False)}
        positions = []
        for rows in self._rows:
            own = by_rows.get(rows)
            digest = own["digest"] if own and same_data else None
            positions.append(Position(digest, b64decode(own["state"]) if own and own["state"] else None))
        found = self._workers.run(TrainWorker.seek, step, per_host(positions))
        self._compare(step, [own.digest for own in positions], found)

    def record(self, step: int, digests: Sequence[int]) -> None:
        if "data" in self._gang.spec.skip_checks:
            return
        by_rows = dict(zip(self._rows, digests, strict=True))
        if len(by_rows) < len(digests) and (finding := diagnose_shared_rows(step, self._rows, digests)):
            raise GangError(finding)
        if step in self._digests:
            self._compare(step, [self._digests[step].get(rows) for rows in self._rows], digests)
        elif step <= self._remember_until:
            self._digests[step] = by_rows

    def _saved_before(self, step: int) -> int:
        """A save may yet fail, and the steps since the one before it are then run again."""
        return min(step, self._remember_until - _STEPS_REMEMBERED)

    def _compare(self, step: int, before: Sequence[int | None], now: Sequence[int | None]) -> None:
        if self._warned or "data" in self._gang.spec.skip_checks:
            return
        if finding := diagnose_repeated_batch(step, before, now, self._iterates):
            self._warned = True
            self._gang.observer.warning(finding)
