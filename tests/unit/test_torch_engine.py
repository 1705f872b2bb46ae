"""The torch_xla engine as on a TPU: one mesh over the whole slice, here 16 CPU devices in one process."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import yaml

from pipelines.data.prepare import prepare_corpus
from tests.greedy import tiny_model
from tests.standins.gcs import fake_gcs
from tests.unit.torch_hosts import BATCH_SIZE, Assorted, Driven, as_hosts, compiles, plain_steps, torch_workers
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


def trained(workload, steps, sharded=True):
    """Each step's metrics, the compiles that they took, and the checksums."""
    run = Driven(workload, sharded=sharded)
    initial = run.engine.checksums()
    run.engine.program("step", run.batch(1))
    run.engine.compile("step", run.batch(1))
    assert run.engine.checksums() == initial
    before = compiles()
    return run.steps(1, steps), compiles() - before, run.engine.checksums()


def assert_like_plain_pytorch(found, workload, tolerance=1e-4):
    for own, plain in zip(found, plain_steps(workload, len(found))[0], strict=True):
        assert own == pytest.approx(plain, abs=tolerance)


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


class Stacked(Assorted):
    """Layers in two groups, whose rates are equal in every third step, when both are 0."""

    def __init__(self, layers, optimizer, dtype="float32", **settings):
        super().__init__(optimizer=optimizer, width=8, **settings)
        self.layers, self.dtype = layers, dtype

    def init(self, seed):
        import torch

        model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(self.layers)]).to(getattr(torch, self.dtype))
        groups = [{"params": [own.weight for own in model]}, {"params": [own.bias for own in model], "lr": 0.02}]
        optimizer = getattr(torch.optim, self.optimizer, None) or _handwritten_optimizer()
        optimizer = optimizer(groups, **self.settings)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: update % 3 / 2)
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def step(self, state, batch):
        state["optimizer"].zero_grad()
        loss = (state["model"](batch.to(state["model"][0].bias.dtype)) - batch).square().mean()
        loss.backward()
        state["optimizer"].step()
        state["schedule"].step()
        return state, {"loss": loss}


def _handwritten_optimizer():
    import torch

    class Handwritten(torch.optim.Optimizer):
        def __init__(self, groups, **settings):
            super().__init__(groups, settings)

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                rate = torch.tensor(group["lr"], device=next(iter(group["params"]), torch.zeros(())).device)
                for weight in group["params"]:
                    weight.copy_(torch.add(weight - weight.grad * rate, weight.grad.sign(), alpha=-group["lr"]))

    return Handwritten


def _transfers(workload):
    """Each step's metrics, and from the second on the most transfers to the devices in one, and the compiles."""
    from torch_xla.debug import metrics

    run = Driven(workload, sharded=False)
    found, before, counts = run.steps(1, 1), compiles(), []
    for step in range(2, 6):
        sent = metrics.metric_data("TransferToDeviceTime")[0]
        found += run.steps(step, step)
        counts.append(metrics.metric_data("TransferToDeviceTime")[0] - sent)
    return found, max(counts), compiles() - before


@pytest.mark.parametrize(
    ("optimizer", "settings", "numbers"),
    [
        ("AdamW", {}, 7),
        ("AdamW", {"dtype": "bfloat16"}, 7),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1}, 7),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, 5),
        ("RMSprop", {"centered": True, "momentum": 0.5, "eps": 1e-3}, 7),
        ("Adagrad", {}, 3),
        ("Handwritten", {}, 3),
    ],
)
def test_a_step_sends_each_of_a_groups_numbers_once_for_all_its_weights(whole_slice, optimizer, settings, numbers):
    workload = Stacked(4, optimizer, **settings)
    found, transfers, compiled = whole_slice(_transfers, workload)[0]
    assert_like_plain_pytorch(found, workload, 1e-2 if "dtype" in settings else 1e-5)
    assert (transfers, compiled) == (2 * numbers + 1, 0), "One is the batch."


def _transfers_in_tracing(workloads):
    from torch_xla.debug import metrics

    counts = []
    for run in map(Driven, workloads):
        run.engine.program("step", run.batch(1))  # This puts the model's constants in torch_xla's cache.
        with run.engine._undone("step"):
            sent = metrics.metric_data("TransferToDeviceTime")[0]
            run.engine._trace("step", run.batch(1), joined=False)
            counts.append(metrics.metric_data("TransferToDeviceTime")[0] - sent)
    return counts


def test_a_deeper_torch_lm_sends_no_more_in_a_step(whole_slice, tmp_path):
    from pipelines.workloads.torch_lm import TorchLm

    corpus = prepare_corpus(REPOSITORY / "LICENSE", min_tokens=65, cache_dir=tmp_path)
    models = [TorchLm(tiny_model(num_layers=layers), corpus) for layers in (1, 3)]
    assert whole_slice(_transfers_in_tracing, models) == [[15, 15]]


def _rare_forms():
    """What each gives in an optimizer's step, and what it gives outside one."""
    import warnings

    import torch

    from tpu_ray.frameworks.torch_xla.scalars import settings_as_inputs

    def forms():
        return [
            torch.rsub(own, other, alpha=0.3),
            own.add(other=other, alpha=0.3),
            own.add(0.3, other),
            own.addcmul(0.3, other, other),
            own.add(other.bfloat16(), alpha=0.3),
            torch.addcdiv(own, own, other, value=torch.tensor(0.3), out=torch.empty_like(own)),
            1 - 2 / own.clamp(min=1.5),
        ]

    class Rare(torch.optim.Optimizer):
        def step(self):
            return forms()

    Driven(Stacked(1, "SGD"))
    own, other = (torch.rand(2, 8) + 1).to("xla")
    optimizer = Rare([torch.zeros(1)], {})
    with warnings.catch_warnings(action="ignore"), settings_as_inputs({"optimizer": optimizer}):
        return torch.stack(optimizer.step() + forms()).cpu().numpy().reshape(2, -1)


def test_the_rarer_forms_of_an_operation_keep_their_meaning_in_an_optimizer(whole_slice):
    np.testing.assert_allclose(*whole_slice(_rare_forms)[0], atol=1e-6)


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


def _checksums_of_changes():
    import torch

    from tpu_ray.frameworks.torch_xla.checksums import checksum
    from tpu_ray.frameworks.torch_xla.shards import HostCopy

    for dtype in (torch.bfloat16, torch.float32, torch.int64):
        tensor = torch.arange(1, 10).reshape(3, 3).to(dtype)
        variants = [tensor, tensor.T, tensor.flip(0), tensor.flip(1)]
        for bit in range(8 * tensor.nbytes):
            variants.append(tensor.clone())
            variants[-1].reshape(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        sums = [checksum(HostCopy.of_whole(variant)) for variant in variants]
        assert sums[0] not in sums[1:]


def test_a_checksum_notices_any_bit_and_a_change_of_order(whole_slice):
    whole_slice(_checksums_of_changes)


def _checks_of_each_kind():
    import torch

    from tpu_ray.frameworks.torch_xla.checksums import checksum, is_finite
    from tpu_ray.frameworks.torch_xla.device_checksums import check_on_devices
    from tpu_ray.frameworks.torch_xla.shards import HostCopy

    engine = Driven(Assorted(), mesh={"fsdp": -1, "tensor": 2}).engine
    specs = {(): (), (32,): (("fsdp",),), (3, 8, 6): ((), ("fsdp",), ("tensor",))}
    kinds = [(torch.float32, shape) for shape in specs]
    kinds += [(own, (3, 8, 6)) for own in (torch.bfloat16, torch.float16, torch.int32, torch.int16, torch.int8)]
    kinds += [(torch.uint8, (32,)), (torch.int64, (32,)), (torch.float64, (32,))]
    tensors, expected = {}, {}
    for dtype, shape in kinds:
        bits = torch.randint(256, (int(np.prod(shape)) * dtype.itemsize,), dtype=torch.uint8).view(dtype).reshape(shape)
        variants = {"any bits": bits}
        if dtype.is_floating_point:
            variants |= {last: bits.nan_to_num() for last in (torch.finfo(dtype).max, -torch.inf, torch.nan)}
        for last, tensor in variants.items():
            if last != "any bits":
                tensor.view(-1)[-1] = last
            name, copy = f"{dtype} {shape} {last}", HostCopy.of_whole(tensor.clone())
            tensors[name], expected[name] = tensor, (checksum(copy), is_finite(copy))
            engine._mesh.place(tensor, specs[shape])
    left = {tensors[name].dtype.itemsize for name in tensors.keys() - check_on_devices(tensors).keys()}
    return engine._check(tensors), expected, left


def test_the_devices_find_the_checksums_that_the_host_would(whole_slice):
    [(found, expected, sizes_left_to_the_host)] = whole_slice(_checks_of_each_kind)
    assert found == expected
    assert sizes_left_to_the_host == {8}


def _cost_of_a_check():
    from torch_xla.debug import metrics

    Driven(Stacked(1, "AdamW")).engine.checksums()
    engine = Driven(Stacked(5, "AdamW")).engine
    fetched, before = metrics.metric_data("InboundData")[1], compiles()
    engine.checksums()
    return metrics.metric_data("InboundData")[1] - fetched, compiles() - before


def test_a_check_fetches_two_words_for_each_tensor_and_compiles_no_more_for_a_deeper_model(whole_slice):
    assert whole_slice(_cost_of_a_check) == [(5 * 2 * 3 * 8, 0)]


def _with_one_bit_changed_on_host_1():
    import torch

    from tpu_ray.frameworks.torch_xla import shards

    engine = Driven(Assorted(), sharded=False).engine
    if torch.distributed.get_rank() == 1:
        copy = shards.copy_to_host(weight := engine.state["model"][0].weight)
        copy.parts[0, 0].view(torch.int32)[-1, -1] ^= 1
        shards.fill(weight, copy)
    return engine.checksums()


def test_hosts_that_differ_in_one_bit_have_other_checksums(two_hosts):
    first, second = two_hosts(_with_one_bit_changed_on_host_1)
    assert [name for name in first if first[name] != second[name]] == ["model/0.weight"]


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


def _non_finite():
    run = Driven(Assorted(lr=float("inf"), optimizer="SGD"))
    run.engine.checksums()
    before = run.engine.non_finite()
    run.steps(1, 1)
    run.engine.checksums()
    return before, run.engine.non_finite()


def test_arrays_that_are_not_finite_are_named(whole_slice):
    [(before, after)] = whole_slice(_non_finite)
    assert before == []
    assert {"model/0.weight", "average"} <= set(after)
    assert "tally/total" not in after
