"""The torch_xla engine as on a TPU: one mesh over the whole slice, here 16 CPU devices in one process."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import yaml

from pipelines.data.prepare import prepare_corpus
from tests.standins.gcs import fake_gcs
from tests.unit.torch_hosts import (
    BATCH_SIZE,
    Assorted,
    Driven,
    as_hosts,
    assert_like_plain_pytorch,
    compiles,
    plain_steps,
    torch_workers,
    trained,
)
from tpu_ray.core.errors import InputError
from tpu_ray.fit.predict import predict
from tpu_ray.fit.spec import FitSpec
from tpu_ray.slices.shape import resolve_slice

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def gcs():
    with fake_gcs() as server:
        yield server


@pytest.fixture(scope="module")
def workers(gcs):
    with torch_workers(3) as workers:
        yield workers


@pytest.fixture(scope="module")
def whole_slice(workers, tmp_path_factory):
    return as_hosts(workers[:1], 1, 16, tmp_path_factory.mktemp("slice"))


@pytest.fixture(scope="module")
def two_hosts(workers, tmp_path_factory):
    return as_hosts(workers[1:], 2, 2, tmp_path_factory.mktemp("hosts"))


@pytest.mark.parametrize(
    ("workload", "sharded"),
    [
        # With these, Adam's bias corrections reach exactly 1 within the run.
        (Assorted(betas=(1e-3, 1e-3), eps=1e-3), True),
        (Assorted(optimizer="SGD", momentum=0.9, batch_norm=True), False),
        (Assorted(optimizer="NAdam"), True),
    ],
)
def test_steps_match_plain_pytorch_and_never_recompile(whole_slice, workload, sharded):
    [(found, compiled, _)] = whole_slice(trained, workload, 8, sharded)
    assert_like_plain_pytorch(found, workload)
    assert compiled == 0


@pytest.mark.parametrize("changes", [{}, {"remat": True, "attention_block": 32, "loss_block": 32, "num_layers": 1}])
def test_torch_lm_matches_plain_pytorch_and_never_recompiles(whole_slice, tmp_path, changes):
    from pipelines.workloads.torch_lm import TorchLm

    model = yaml.safe_load((REPOSITORY / "conf/model/tiny.yaml").read_text()) | changes
    corpus = prepare_corpus(REPOSITORY / "LICENSE", min_tokens=65, cache_dir=tmp_path)
    [(found, compiled, _)] = whole_slice(trained, TorchLm(model, corpus), 7)
    assert_like_plain_pytorch(
        found, TorchLm(model | {"remat": False, "attention_block": 64, "loss_block": 64}, corpus), 1e-3
    )
    assert compiled == 0


def test_emulated_hosts_match_plain_pytorch_and_count_globally(two_hosts):
    first, second = two_hosts(trained, Assorted(), 5)
    assert first == second
    assert_like_plain_pytorch(first[0], Assorted())
    assert first[1] == 0


def test_emulated_hosts_keep_one_state_with_batch_norm_and_dropout(two_hosts):
    first, second = two_hosts(trained, Assorted(dropout=0.5, batch_norm=True), 2)
    assert first == second


def _programs(*workloads):
    runs = [Driven(workload) for workload in workloads]
    before = compiles()
    return [run.engine.program("step", run.batch(1)) for run in runs], compiles() - before


def test_programs_are_compared_without_running(whole_slice, two_hosts):
    [((one, same, other), compiled)] = whole_slice(_programs, Assorted(), Assorted(), Assorted(dropout=0.1))
    assert one == same != other
    assert compiled == 0
    first, second = two_hosts(_programs, Assorted(dropout=0.1))
    assert first == second


def _continued(location):
    """A run that goes on during its save, and another that takes over from the checkpoint."""
    first, second = Driven(Assorted(dropout=0.5)), Driven(Assorted(dropout=0.5))
    initial = second.engine.checksums()
    first.steps(1, 2)
    saved = first.engine.checksums()
    first.engine.start_save(location)
    later = first.steps(3, 5)
    first.engine.wait_for_save()
    second.engine.restore(location)
    assert second.engine.checksums() == saved
    assert second.steps(3, 5) == later
    assert second.engine.checksums() == first.engine.checksums() != saved
    second.engine.initialize()
    assert second.engine.checksums() == initial
    return saved


def _restored(location, sharded, width=64):
    run = Driven(Assorted(width=width), sharded=sharded)
    run.engine.restore(location)
    return run.engine.checksums()


@pytest.mark.parametrize("bucket", [None, "bucket", "zonal"])
def test_a_checkpoint_restores_exactly_on_any_slice(whole_slice, two_hosts, tmp_path, gcs, bucket):
    root = f"gs://{bucket}/run" if bucket else tmp_path
    [saved] = whole_slice(_continued, f"{root}/large")
    assert two_hosts(_restored, f"{root}/large", True) == [saved] * 2
    saved, _ = two_hosts(_continued, f"{root}/small")
    assert whole_slice(_restored, f"{root}/small", True) == whole_slice(_restored, f"{root}/small", False) == [saved]
    assert (f"{bucket}/run/small/.metadata" in gcs.objects) or not bucket
    assert not gcs.unfinalized


def _continued_from_a_snapshot(sharded):
    first, second = (Driven(Assorted(dropout=0.5, batch_norm=True), sharded=sharded) for _ in range(2))
    first.steps(1, 2)
    saved = first.engine.checksums()
    shards, values = first.engine.copy_shards()
    assert {shard: part.nbytes for shard, part in shards.items()} == {
        own: own.num_bytes for own in second.engine.shards()
    }
    later = first.steps(3, 5)
    second.engine.load_shards(shards.get, values)
    assert second.engine.checksums() == saved
    assert second.steps(3, 5) == later
    return second.engine.checksums() == first.engine.checksums() != saved


@pytest.mark.parametrize("sharded", [False, True])
def test_a_snapshot_restores_exactly(whole_slice, two_hosts, sharded):
    assert (
        whole_slice(_continued_from_a_snapshot, sharded) + two_hosts(_continued_from_a_snapshot, sharded) == [True] * 3
    )


def _dropout_losses():
    run = Driven(Assorted(dropout=0.5, lr=0.0))
    return [run.engine.dispatch(kind, run.batch(1))()["loss"] for kind in ("step", "evaluate") * 2]


def test_dropout_differs_between_steps_and_is_off_for_evaluation(whole_slice):
    [(first, evaluated, second, again)] = whole_slice(_dropout_losses)
    assert len({first, second, evaluated}) == 3
    assert evaluated == again


def _save(location):
    try:
        Driven(Assorted()).save(location)
    except Exception as error:
        return type(error).__name__
    return None


def test_a_failed_write_raises_there_and_is_an_echo_elsewhere(two_hosts, tmp_path, gcs):
    (tmp_path / "blocked/__1_0.distcp").mkdir(parents=True)
    assert two_hosts(_save, tmp_path / "blocked") == ["SaveFailedElsewhere", "IsADirectoryError"]
    gcs.put("locked/other", b"")
    gcs.read_only.add("locked")
    assert two_hosts(_save, "gs://locked/run") == ["OSError"] * 2
    assert two_hosts(_save, tmp_path / "free") == [None] * 2


def test_a_wrong_newer_or_damaged_checkpoint_is_refused(whole_slice, tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    whole_slice(_save, tmp_path)
    with pytest.raises(
        InputError, match=r"average is torch.bfloat16\[64, 64\] there and torch.bfloat16\[32, 32\] here"
    ):
        whole_slice(_restored, str(tmp_path), True, 32)
    os.truncate(tmp_path / "__0_0.distcp", 5000)
    with pytest.raises((RuntimeError, EOFError, OSError)):
        whole_slice(_restored, str(tmp_path), True)
    dcp.save({"/version": torch.tensor(2)}, checkpoint_id=tmp_path / "newer", no_dist=True)
    with pytest.raises(InputError, match="format version 2"):
        whole_slice(_restored, str(tmp_path / "newer"), True)


def _pieces(name):
    return Driven(Assorted()).engine.pieces(name)


def test_the_hosts_have_each_piece_once(whole_slice, two_hosts):
    expected = plain_steps(Assorted(), 0)[1]["model"][0].weight.detach().numpy()
    for run, count in ((whole_slice, 16), (two_hosts, 2)):
        parts = [part for host in run(_pieces, "model/0.weight") for part in host.parts]
        assert len(parts) == count
        np.testing.assert_array_equal(np.concatenate([part for _, part in parts]), expected)
        assert all((expected[index] == part).all() for index, part in parts)


class Mistaken(Assorted):
    def __init__(self, mistake):
        super().__init__()
        self.mistake = mistake

    def init(self, seed):
        state = super().init(seed)
        return {"bare": state["model"], "nested": {"all": [state["model"]]}}.get(self.mistake, state)

    def step(self, state, batch):
        loss = {"loss": batch.mean()}
        return {"no state": loss, "vector": (state, {"loss": batch}), "grows": (state | {"new": 1}, loss)}[self.mistake]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("bare", "init must give the state as a dict"),
        ("nested", "Sequential at all/0"),
        ("no state", r"must return \(state, metrics\)"),
        ("vector", "'loss' must be one number"),
        ("grows", "step added or dropped new"),
    ],
)
def test_a_workloads_mistakes_are_named(whole_slice, mistake, message):
    with pytest.raises(TypeError, match=message):
        whole_slice(_programs, Mistaken(mistake))


def _bytes_on_first_device():
    import torch_xla

    run = Driven(Assorted())
    run.steps(1, 1)
    run.engine.checksums()
    tensors = [tensor for tensor in run.engine._contents().tensors.values() if tensor.device.type == "xla"]
    return sum(shards[0][0].nbytes for shards in torch_xla._XLAC._get_local_shards(tensors))


def test_fit_gives_the_states_exact_bytes_as_a_lower_bound(whole_slice):
    def sized(make_workload):
        return predict(FitSpec(make_workload, sharded=True, framework="torch_xla"), resolve_slice("v4-32"), BATCH_SIZE)

    fit = sized(Assorted)
    assert [fit.state_bytes] == whole_slice(_bytes_on_first_device)
    assert (fit.optimizer_bytes, fit.batch_bytes) == (2 * fit.parameter_bytes, 2 * 64 * 4)
    assert fit.fits
    assert "lower bound" in fit.table()

    # Four terabytes of weights.
    huge = sized(functools.partial(Assorted, width=2**20))
    assert huge.parameter_bytes == (2**42 + 4 * 2**22) // 16
    assert "at least" in huge.diagnosis().summary
    assert "fit.search" not in huge.diagnosis().fix


class Scheduled(Assorted):
    def init(self, seed):
        from torch.optim import lr_scheduler

        state = super().init(seed)
        optimizer = state["optimizer"]
        optimizer.param_groups[0]["lr"] = self.settings["lr"]
        parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
        self.state = state | {"schedule": lr_scheduler.SequentialLR(optimizer, parts, [2])}
        return self.state


def _with_changed_settings(location):
    first = Driven(Scheduled(lr=0.1, weight_decay=0.5))
    first.steps(1, 4)
    first.save(location)
    second = Driven(Scheduled(lr=0.001, weight_decay=0.25))
    second.engine.restore(str(location))
    second.engine.reset_hyperparameters()
    before, after = first.engine.checksums(), second.engine.checksums()
    second.steps(5, 6)
    group = second.workload.state["optimizer"].param_groups[0]
    return {name for name in before if before[name] != after[name]}, group["lr"], group["weight_decay"]


def test_changed_settings_have_their_effect_and_the_schedule_keeps_its_place(two_hosts, tmp_path):
    expected = plain_steps(Scheduled(lr=0.001), 6)[1]["optimizer"].param_groups[0]["lr"]
    assert two_hosts(_with_changed_settings, tmp_path) == [({"optimizer", "schedule"}, expected, 0.25)] * 2


class Merging(Assorted):
    """Its export does what merging a LoRA adapter does, and more."""

    def init(self, seed):
        import torch

        state = super().init(seed)
        self.model = state["model"]
        self.model.merged = []
        torch.nn.utils.parametrize.register_parametrization(self.model[1], "weight", torch.nn.Tanh())
        return state

    def export(self, state, folder):
        import torch

        torch.nn.utils.parametrize.remove_parametrizations(self.model[1], "weight")
        self.model[0].weight.data += 1
        self.model[3] = torch.nn.Identity()
        self.model.merged.append("adapter")
        self.model.eval().requires_grad_(False).half()
        state["tally"].calls = -1
        del state["average"]
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            torch.save(self.model.state_dict(), folder / "merged.pt")


def _training_on(folder, exports):
    import torch

    run = Driven(Merging(dropout=0.5))
    run.steps(1, 1)
    if exports:
        run.engine.export(folder if torch.distributed.get_rank() == 1 else None)
    return run.engine.checksums(), run.steps(2, 3), run.engine.checksums(), run.workload.model.merged


def test_an_export_runs_as_on_one_machine_and_leaves_the_live_state_as_it_was(two_hosts, tmp_path):
    assert two_hosts(_training_on, tmp_path, True) == two_hosts(_training_on, tmp_path, False)
    assert (tmp_path / "merged.pt").exists()
