"""`load_weights`, `warm_start`, `init_from` and `read_checkpoint`, with JAX on 16 devices."""

import json
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tpu_ray
from tests.standins.gcs import fake_gcs
from tests.unit.jax_hosts import Annotated, engine_for, sixteen_devices, started
from tests.unit.test_released import RELEASES
from tpu_ray.checkpoint.reading import find_checkpoint, open_weights
from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.core.errors import InputError
from tpu_ray.core.files import write_file
from tpu_ray.diagnosis.layout import diagnose_constants
from tpu_ray.frameworks import stored

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
WEIGHTS = {"up": RNG.normal(size=(64, 32)).astype(ml_dtypes.bfloat16), "scale": RNG.normal(size=32).astype(np.float32)}


@pytest.fixture(scope="module")
def gcs():
    with fake_gcs() as server:
        yield server


@pytest.fixture(scope="module")
def run(gcs):
    with sixteen_devices() as run:
        yield run


class Warm:
    def __init__(self, path, how="like"):
        self.path, self.how = path, how

    def init(self, seed):
        import jax.numpy as jnp

        return {"params": {"block": {"up": jnp.ones((64, 32)), "scale": jnp.ones(32)}, "head": jnp.ones((32, 64))}}

    def partition_specs(self, state):
        return tpu_ray.specs_by_path({"up": ("fsdp", "tensor")})

    def warm_start(self, state):
        params = state["params"]
        if self.how == "like":
            return {"params": tpu_ray.load_weights(self.path, params, rename={"head": None})}
        if self.how == "transposed":
            return {"params": params | {"head": tpu_ray.load_weights(self.path)["block.up"].T}}
        return {
            "numpy": lambda: {"params": params | {"block": WEIGHTS}},
            "forgetful": lambda: params,
            "misshapen": lambda: {"params": params | {"head": WEIGHTS["up"]}},
            "missing": lambda: tpu_ray.load_weights(self.path, state),
            "other shape": lambda: tpu_ray.load_weights(self.path, params, rename={"head": "block/up"}),
        }[self.how]()

    def batch(self, rows):
        return np.zeros(len(rows), np.float32)

    def step(self, state, batch):
        return state, {"loss": batch.sum()}


def _warm_started(workload):
    import jax

    engine, batch = started(workload)
    assert engine.warm_start()
    engine.dispatch("step", batch)()  # The compiled step refuses any other sharding or type.
    return jax.device_get(engine._state["params"])


def _save_with_orbax(folder, style):
    import jax
    import orbax.checkpoint as ocp

    tree = {"block": jax.tree.map(jax.numpy.asarray, WEIGHTS), "note": None, "epoch": 3}
    if style == "manager":
        with ocp.CheckpointManager(folder) as manager:
            manager.save(9, args=ocp.args.StandardSave(jax.tree.map(lambda leaf: leaf * 0, tree)))
            manager.save(10, args=ocp.args.StandardSave(tree))
    elif style == "v1":
        ocp.v1.save(folder, tree)
    else:
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(folder, tree)


def save_as_shards(folder):
    """As Hugging Face does, beside a file that the index does not list."""
    folder.mkdir()
    for name in WEIGHTS:
        save_file({f"block.{name}": WEIGHTS[name]}, folder / f"model-{name}.safetensors", {"format": "pt"})
    save_file({"block.up": np.zeros((64, 32))}, folder / "consolidated.safetensors")
    listed = {f"block.{name}": f"model-{name}.safetensors" for name in WEIGHTS}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    return folder


@pytest.mark.parametrize("style", ["safetensors", "manager", "v1", "plain", "gs://safetensors", "gs://v1", "numpy"])
def test_warm_start_loads_each_kind_of_file_into_the_sharded_state(run, tmp_path, style):
    folder, kind = tmp_path / "my [weights]" if "safe" in style else tmp_path / "weights", style.removeprefix("gs://")
    save_as_shards(folder) if kind in ("safetensors", "numpy") else run(_save_with_orbax, folder, kind)
    if style.startswith("gs://"):
        for file in (path for path in folder.rglob("*") if path.is_file()):
            write_file(f"gs://bucket/{kind}/{file.relative_to(folder)}", file.read_bytes())
        folder = f"gs://bucket/{kind}"
    params = run(_warm_started, Warm(folder, "numpy" if kind == "numpy" else "like"))
    np.testing.assert_equal(params["block"], {name: array.astype(np.float32) for name, array in WEIGHTS.items()})
    assert (params["head"] == 1).all()


def test_without_like_weights_can_be_rearranged_on_the_devices(run, tmp_path):
    params = run(_warm_started, Warm(save_as_shards(tmp_path / "weights"), "transposed"))
    np.testing.assert_equal(params["head"], WEIGHTS["up"].T.astype(np.float32))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("forgetful", "must return the whole state.*added block/scale"),
        ("misshapen", r"gave params/head the shape \[64, 32\], not \[32, 64\]"),
        ("missing", "has no array params/block/scale. The nearest are: block.scale"),
        ("other shape", r"block.up has shape \[64, 32\] in .*, but \[32, 64\] is needed"),
    ],
)
def test_weights_that_do_not_suit_the_state_are_refused_by_name(run, tmp_path, how, message):
    with pytest.raises(InputError, match=message):
        run(_warm_started, Warm(save_as_shards(tmp_path / "weights"), how))


def test_files_that_are_not_whole_weights_are_refused(tmp_path):
    folder = save_as_shards(tmp_path / "weights")
    file = folder / "model-up.safetensors"
    for content, message in [
        (file.read_bytes()[:-2], r"model-up.safetensors can't be read: it has \d+ bytes, not"),
        (b"version https://git-lfs.github.com/spec/v1\n", "no safetensors header"),
        (None, "model-up.safetensors can't be read: it does not exist"),
    ]:
        file.write_bytes(content) if content else file.unlink()
        with pytest.raises(InputError, match=message):
            open_weights(folder)
    (tmp_path / "pytorch_model.bin").touch()
    for path, message in [(tmp_path, "has neither safetensors nor"), (tmp_path / "typo", "typo does not exist")]:
        with pytest.raises(InputError, match=message):
            open_weights(path)
    save_file({"up": np.zeros((4, 4), np.int8)}, tmp_path / "quantized.safetensors")
    with pytest.raises(InputError, match="up is stored as whole numbers, but floating-point"):
        tpu_ray.load_weights(tmp_path / "quantized.safetensors", {"up": np.zeros((4, 4), np.float32)})


def test_a_host_reads_only_its_own_rows_and_a_block_at_a_time(tmp_path, monkeypatch):
    lengths, read_ranges = [], stored.read_ranges
    monkeypatch.setattr(stored, "_BLOCK_BYTES", 5 * 64)
    monkeypatch.setattr(stored, "read_ranges", lambda *args: lengths.append(args[2]) or read_ranges(*args))
    array = open_weights(save_as_shards(tmp_path / "weights")).find((64, 32), "block/up")
    left, right = array.read([((16, 32), (0, 8)), ((16, 32), (24, 32))])
    assert (left.tolist(), right.tolist()) == (WEIGHTS["up"][16:32, :8].tolist(), WEIGHTS["up"][16:32, 24:].tolist())
    assert lengths == [320, 320, 320, 64]


class LoadsInInit(Warm):
    def init(self, seed):
        import jax

        table = np.ones((256, 256), np.float32)
        made = {"plain": lambda: table, "jitted": jax.jit(lambda: table * jax.numpy.ones(256))}
        return super().init(seed) | {"table": made.get(self.how, lambda: jax.numpy.ones((256, 256)))()}


def _constant_bytes(how):
    return engine_for(LoadsInInit("", how)).constant_bytes()


@pytest.mark.parametrize(("how", "warns"), [("plain", True), ("jitted", True), ("made on the devices", False)])
def test_weights_that_init_builds_into_its_program_are_noticed(run, how, warns):
    assert bool(diagnose_constants(run(_constant_bytes, how), 2**19)) is warns


def _save_run(folder):
    import jax

    engine, batch = started(Annotated())
    store = CheckpointStore(str(folder))
    store.claim({})
    for step in (1, 2):
        engine.dispatch("step", batch)()
        engine.start_save(store.state_location(step))
        engine.wait_for_save()
        store.commit(step, {"checksums": engine.checksums()}, [], 3)
    return jax.device_get(engine._state[0]["first"]["kernel"][...])


@pytest.fixture(scope="module")
def saved(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, run(_save_run, folder)


def _take_weights(folder):
    engine, _ = started(Annotated(), {"fsdp": 2, "tensor": 8}, seed=1)
    before = engine.checksums()
    return before, engine.take_weights(find_checkpoint(folder).arrays()), engine.checksums()


def test_init_from_takes_weights_and_statistics_but_no_moment_counter_or_key(run, saved):
    before, taken, after = run(_take_weights, saved[0])
    layers = {"first": "bias kernel", "mu": "bias kernel", "norm": "bias mean scale var"}
    assert taken.names == [f"0/{layer}/{name}/value" for layer, names in layers.items() for name in names.split()]
    theirs = find_checkpoint(saved[0]).checksums
    assert after == before | {name: theirs[name] for name in taken.names} != theirs


def test_read_checkpoint_gives_dicts_or_the_users_own_tree(saved):
    import jax
    from flax import nnx

    folder, kernel = saved
    tree = tpu_ray.read_checkpoint(folder)
    np.testing.assert_equal(tree["0"]["first"]["kernel"]["value"], kernel)
    assert [own["1"]["step"]["value"] for own in (tree, tpu_ray.read_checkpoint(folder, step=1))] == [2, 1]
    with nnx.use_eager_sharding(False):
        like = jax.eval_shape(lambda: Annotated().init(0))
    state = tpu_ray.read_checkpoint(folder / "step-00000002", like=like)
    assert isinstance(state[0]["first"]["kernel"], nnx.Param)
    np.testing.assert_equal(state[0]["first"]["kernel"].get_raw_value(), kernel)


def test_read_checkpoint_passes_over_a_damaged_step_unless_it_was_asked_for(saved, tmp_path, caplog):
    folder = shutil.copytree(saved[0], tmp_path / "saved")
    (folder / "step-00000002/state/manifest.ocdbt").unlink()
    assert tpu_ray.read_checkpoint(folder)["1"]["step"]["value"] == 1
    assert "Step 2 is damaged" in caplog.text
    for path, step, message in [
        (folder, 2, "step 2 is damaged.*manifest.ocdbt is missing"),
        (folder, 7, "has no step 7. It has: 1, 2"),
        (tmp_path, None, "There is no checkpoint in"),
    ]:
        with pytest.raises(InputError, match=message):
            tpu_ray.read_checkpoint(path, step=step)


READ_RELEASED = """
import sys, numpy as np, tpu_ray

def lookup(tree, name):
    return lookup(tree[name.partition("/")[0]], name.partition("/")[2]) if name else tree

for run in sys.argv[1:]:
    tree, stored = tpu_ray.read_checkpoint(run), np.load(f"{run}/model/weights.npz")
    assert all(np.array_equal(lookup(tree, name), stored[name]) for name in stored)
    print(len(stored) > 5, sorted(tree))
print(tree["schedule"]["last_epoch"], tree["optimizer"]["state"][0]["exp_avg"].shape)
print({"jax", "ray", "torch_xla"} & sys.modules.keys())
"""


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_released_checkpoints_are_read_without_ray_or_a_backend(release):
    command = [sys.executable, "-c", READ_RELEASED, release / "jax_lm", release / "torch_lm"]
    assert subprocess.check_output(command, text=True).splitlines() == [
        "True ['opt_state', 'params']",
        "True ['model', 'optimizer', 'schedule']",
        "30 (256, 8)",
        "set()",
    ]
