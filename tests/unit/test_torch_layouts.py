"""Meshes, specs and existing weights with torch_xla, on the one-process mesh of 16 devices."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest

import tpu_ray
from pipelines.data.prepare import prepare_corpus
from tests.greedy import tiny_model
from tests.unit.torch_hosts import Assorted, Driven, as_hosts, compiles, plain_steps, torch_workers
from tpu_ray.checkpoint.reading import find_checkpoint
from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.core.errors import InputError
from tpu_ray.fit.predict import predict
from tpu_ray.fit.spec import FitSpec
from tpu_ray.slices.layout import Layout
from tpu_ray.slices.shape import resolve_slice

pytestmark = pytest.mark.slow

TWO_AXES = {"fsdp": -1, "tensor": 2}


@pytest.fixture(scope="module")
def workers():
    with torch_workers(3) as workers:
        yield workers


@pytest.fixture(scope="module")
def run(workers, tmp_path_factory):
    whole_slice = as_hosts(workers[:1], 1, 16, tmp_path_factory.mktemp("slice"))
    return lambda *call: whole_slice(*call)[0]


@pytest.fixture(scope="module")
def two_hosts(workers, tmp_path_factory):
    return as_hosts(workers[1:], 2, 2, tmp_path_factory.mktemp("hosts"))


class Split(Assorted):
    def partition_specs(self, state):
        return {"model": {"0.weight": ("tensor", "fsdp"), "0.bias": ("tensor",)}, "tiled": (None, "tensor")}

    def evaluate(self, state, batch):
        loss = super().evaluate(state, batch)["loss"]
        return {"loss": loss, "nested": {"twice": 2 * loss}}


def _shard_shapes(driven):
    return {name: {part.shape for _, part in driven.engine.pieces(name).parts} for name in driven.engine._placed}


def _trained(workload, mesh, num_slices=1, steps=3):
    driven = Driven(workload, mesh=mesh, num_slices=num_slices)
    driven.engine.compile("step", driven.batch(1))
    before = compiles()
    return driven.steps(1, steps), compiles() - before, _shard_shapes(driven)


@pytest.mark.parametrize(
    ("mesh", "num_slices", "weight", "average"),
    [
        (TWO_AXES, 1, (32, 8), (8, 64)),
        (TWO_AXES, 2, (32, 16), (16, 64)),
        ({"fsdp": 1, "tensor": 16}, 1, (4, 64), (64, 64)),
    ],
)
def test_each_layout_matches_plain_pytorch_and_the_optimizer_follows(run, mesh, num_slices, weight, average):
    found, compiled, shapes = run(_trained, Split(), mesh, num_slices)
    assert found == [pytest.approx(own, abs=1e-4) for own in plain_steps(Assorted(), 3)[0]]
    assert compiled == 0
    assert shapes["model/0.weight"] == shapes["optimizer/state/0/exp_avg"] == {weight}
    assert shapes["average"] == {average}


def test_fits_lower_bound_follows_the_mesh_and_the_specs():
    fit = predict(FitSpec(Split, False, {"fsdp": 1, "tensor": 16}, "torch_xla"), resolve_slice("v4-32"), 3)
    whole = sum(weight.nbytes for weight in Split().init(0)["model"].parameters())
    assert fit.parameter_bytes == whole - (64 * 64 + 64) * 4 * 15 // 16
    assert (fit.optimizer_bytes, fit.batch_bytes) == (2 * fit.parameter_bytes, 3 * 64 * 4)


def test_torch_lm_with_a_tensor_axis_matches_plain_pytorch(run, two_hosts, tmp_path):
    from pipelines.workloads.torch_lm import TorchLm

    corpus = prepare_corpus(Path(__file__).parents[2] / "LICENSE", min_tokens=65, cache_dir=tmp_path)
    workload = TorchLm(tiny_model(num_layers=1), corpus)
    found, compiled, shapes = run(_trained, workload, TWO_AXES)
    expected = [pytest.approx(own, abs=1e-4) for own in plain_steps(workload, 3)[0]]
    assert found == expected
    assert [own for own, _, _ in two_hosts(_trained, workload, TWO_AXES, 1, 1)] == [expected[:1]] * 2
    assert (compiled, shapes["model/layers.0.qkv"], shapes["model/layers.0.mlp_out"]) == (0, {(64, 8)}, {(8, 64)})


def _hugging_face_shapes(family, folder):
    from types import SimpleNamespace

    import transformers

    from pipelines.workloads.hf_causal_lm import HfCausalLm

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    config = transformers.AutoConfig.for_model(family, vocab_size=64, bos_token_id=0, eos_token_id=0, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    settings = {"seq_len": 8, "learning_rate": 0.1, "warmup_steps": 0, "weight_decay": 0, "max_grad_norm": 1}
    return _shard_shapes(Driven(HfCausalLm(str(folder), SimpleNamespace(vocab_size=64), **settings), mesh=TWO_AXES))


def test_a_hugging_face_models_matrices_are_split_over_the_tensor_axis(run, tmp_path):
    assert run(_hugging_face_shapes, "llama", tmp_path / "a")["model/model.layers.0.mlp.up_proj.weight"] == {(64, 4)}
    assert run(_hugging_face_shapes, "gpt2", tmp_path / "b")["model/transformer.h.0.mlp.c_fc.weight"] == {(4, 64)}


def _save_run(folder):
    driven, store = Driven(Split(), mesh=TWO_AXES), CheckpointStore(str(folder))
    driven.steps(1, 2)
    store.claim({})
    driven.save(store.state_location(2))
    store.commit(2, {"checksums": driven.engine.checksums()}, [], 3)
    held_out = driven.engine.dispatch("evaluate", driven.batch(9))()
    return held_out, driven.steps(3, 3), driven.engine.checksums()


@pytest.fixture(scope="module")
def saved(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    after = run(_save_run, folder)
    return find_checkpoint(folder), *after


def _restored(location, workload, mesh):
    driven = Driven(workload, mesh=mesh, sharded=False)
    driven.engine.restore(location)
    return driven.engine.checksums(), driven.steps(3, 3), driven.engine.checksums()


def test_a_checkpoint_restores_into_every_layout_and_into_its_own_to_the_same_bits(run, saved):
    source, held_out, next_step, last = saved
    assert held_out == {"loss": held_out["loss"], "nested/twice": 2 * held_out["loss"]}
    assert run(_restored, source.location, Split(), TWO_AXES) == (source.checksums, next_step, last)
    for mesh in (None, {"fsdp": -1}):
        restored, [step], _ = run(_restored, source.location, Assorted(), mesh)
        assert (restored, step) == (source.checksums, pytest.approx(next_step[0], abs=1e-4))


def test_emulated_hosts_keep_a_tensor_axis_within_each_and_refuse_one_across(two_hosts):
    first, second = two_hosts(_trained, Split(), TWO_AXES)
    assert first[0] == second[0] == [pytest.approx(own, abs=1e-4) for own in plain_steps(Assorted(), 3)[0]]
    assert first[2]["model/0.weight"] == {(32, 64)}
    with pytest.raises(InputError, match=r"tensor=4, which would reach across hosts.*the emulator can't link"):
        two_hosts(_trained, Split(), {"fsdp": 1, "tensor": 4})


def test_a_spec_that_cannot_work_is_refused_with_its_array_and_axis(run):
    with pytest.raises(InputError, match=r"model/0.weight.*has no axis tensor"):
        run(_trained, Split(), {"fsdp": -1})


def _on_a_tpu(layout, ordinals):
    """This host's rows and the mesh's order, with the attributes that libtpu gives its devices."""
    from unittest.mock import patch

    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr

    from tpu_ray.frameworks.torch_xla import training_mesh
    from tpu_ray.frameworks.torch_xla.mesh import SliceMesh

    places = product(range(4), range(2), range(2))
    chips = [{"name": f"TPU:{n}", "coords": [x, y, z], "core_on_chip": 0} for n, (z, y, x) in enumerate(places)]
    with (
        patch.object(xr, "global_runtime_device_attributes", lambda: list(chips)),
        patch.object(xm, "xla_device_hw", lambda device: "TPU"),
        patch.object(training_mesh, "local_ordinals", lambda: ordinals),
    ):
        mesh = training_mesh.TrainingMesh(SliceMesh(emulated=False), layout)
    return mesh.mesh.get_logical_mesh().tolist(), mesh.rows(8)


def test_on_a_tpu_the_order_is_jaxs_and_a_host_has_the_rows_of_its_devices(run):
    from jax.experimental.mesh_utils import create_device_mesh

    from tests.standins.chips import Device

    places = product(range(4), range(2), range(2))
    chips = [Device(n, (x, y, z), 0, z, 0, "TPU v4") for n, (z, y, x) in enumerate(places)]
    expected = np.vectorize(lambda chip: chip.id)(create_device_mesh((1, 4, 4), chips))
    order, rows = run(_on_a_tpu, Layout.of({"fsdp": 4, "tensor": 4}, False, 16), [4, 5, 6, 7])
    assert order == expected.tolist() != np.arange(16).reshape(1, 4, 4).tolist()
    assert rows == tuple(row for row in range(8) if {4, 5, 6, 7} & set(expected[0, row // 2]))


class Warm(Split):
    def __init__(self, path, how):
        super().__init__()
        self.path, self.how = path, how

    def init(self, seed):
        import torch

        with torch.device("meta" if "meta" in self.how else "cpu"):
            state = super().init(seed)
        return {name: state[name] for name in ("model", "optimizer")} | {"tiled": torch.zeros(64, 64)}

    def warm_start(self, state):
        from safetensors.torch import load_file

        if "load_state_dict" in self.how:
            state["model"].load_state_dict(load_file(self.path), strict=False, assign="assign" in self.how)
        else:
            tpu_ray.load_weights(
                self.path, state["model"], rename={"1.bias": None} if "forgetful" in self.how else None
            )
        return state

    def step(self, state, batch):
        loss = self.evaluate(state, batch)["loss"]
        loss.backward()
        state["optimizer"].step()
        return state, {"loss": loss}


def _warm_started(workload):
    driven = Driven(workload, mesh=TWO_AXES)
    driven.engine.compile("step", driven.batch(1))
    driven.engine.checksums()
    assert driven.engine.non_finite() == []
    assert driven.engine.warm_start()
    before = compiles()
    return [own["loss"] for own in driven.steps(1, 2)], compiles() - before, _shard_shapes(driven)["model/0.weight"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """In bfloat16, with the tied weight under its second name. Also the losses of plain PyTorch from there."""
    import torch
    from safetensors.torch import save_file

    path, workload = tmp_path_factory.mktemp("weights") / "model.safetensors", Warm("", "")
    torch.manual_seed(7)
    state = workload.init(7)
    stored = {name: own.bfloat16() for name, own in state["model"].state_dict().items() if name != "0.weight"}
    save_file(stored, path)
    state["model"].load_state_dict(stored, strict=False)
    losses = []
    for step in (1, 2):
        state["optimizer"].zero_grad()
        batch = torch.tensor(workload.batch(tpu_ray.Rows(0, step, "train", 32, tuple(range(32)))))
        losses.append(workload.step(state, batch)[1]["loss"].item())
    return path, losses


@pytest.mark.parametrize("how", ["load_weights", "meta", "load_state_dict"])
def test_warm_start_fills_the_sharded_model_even_one_that_init_never_built(run, weights, how):
    path, losses = weights
    assert run(_warm_started, Warm(path, how)) == (pytest.approx(losses, abs=1e-4), 0, {(32, 8)})


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("meta, forgetful", "left model/1.bias on the meta device"),
        ("load_state_dict, assign", "fill the state in place"),
    ],
)
def test_a_warm_start_that_would_train_the_wrong_weights_is_refused(run, weights, how, message):
    with pytest.raises(InputError, match=message):
        run(_warm_started, Warm(weights[0], how))


def _take_weights(source):
    engine = Driven(Assorted(), mesh={"fsdp": -1}, seed=1).engine
    return engine.checksums(), engine.take_weights(source.arrays()), engine.checksums()


def test_init_from_takes_the_weights_but_no_optimizer_schedule_or_counter(run, saved):
    before, taken, after = run(_take_weights, saved[0])
    assert {name.partition("/")[0] for name in taken.names} == {"model", "average", "tiled"}
    assert after == before | {name: saved[0].checksums[name] for name in taken.unchanged} != before


def test_read_checkpoint_fills_the_users_own_modules(saved):
    folder = Path(saved[0].location).parents[1]
    state, tree = tpu_ray.read_checkpoint(folder, like=Assorted().init(0)), tpu_ray.read_checkpoint(folder)
    expected = plain_steps(Assorted(), 2)[1]["model"][4].weight.detach()
    np.testing.assert_allclose(state["model"][4].weight.detach(), expected, atol=1e-4)
    np.testing.assert_equal(tree["model"]["0.weight"], state["model"][0].weight.detach().numpy())
    assert (state["count"], state["tally"].calls, tree["count"], tree["average"].dtype.name) == (2, 2, 2, "bfloat16")
