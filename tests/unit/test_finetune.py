"""Both fine-tuning workloads in one process, with transformers and peft as the referees."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pipelines.data.packing import Packing
from pipelines.data.prepare import prepare_corpus
from pipelines.data.pretrained import Pretrained
from pipelines.data.pretrained_tokenizer import PretrainedTokenizer
from pipelines.workloads.hf_config import FineTuning
from tests.small_models import chats, load, transformers_loss, write_model, write_records
from tpu_ray import Rows
from tpu_ray.core.errors import InputError
from tpu_ray.slices.layout import Layout

pytestmark = pytest.mark.slow

TRAIN, HELD_OUT, BATCH = chats(14), chats(21, seed=1), 16
SETTINGS = {"seq_len": 128, "learning_rate": 0.01, "warmup_steps": 0, "weight_decay": 0, "max_grad_norm": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    write_model(folder / "model", "qwen2")
    write_records(folder / "train.jsonl", TRAIN)
    write_records(folder / "held.jsonl", HELD_OUT)
    return folder


def examples(folder, *, shares_rows=True):
    return prepare_corpus(
        folder / "train.jsonl",
        eval_path=folder / "held.jsonl",
        min_tokens=129,
        packing=Packing(128, shares_rows=shares_rows),
        cache_dir=folder,
        tokenizer=PretrainedTokenizer(Pretrained.find(str(folder / "model"))),
    )


def rows(step, split="train"):
    return Rows(0, step, split, BATCH, tuple(range(BATCH)))


def train_in_jax(folder, *, mesh=None, shares_rows=True, **settings):
    """Two steps, each on all of the training data."""
    import jax

    from pipelines.workloads.finetune import Finetune
    from tpu_ray.frameworks.jax.engine import JaxEngine

    corpus, devices = examples(folder, shares_rows=shares_rows), jax.devices()[: None if mesh else 1]
    workload = Finetune(str(folder / "model"), corpus, 2, "base/name", **SETTINGS | settings)
    engine = JaxEngine(workload, Layout.of(mesh, False, len(devices)), devices, seed=0, batch_size=BATCH)
    for kind in ("step", "evaluate")[: 1 if mesh else 2]:
        engine.program(kind, workload.batch(rows(1)))
        engine.compile(kind, workload.batch(rows(1)))
    engine.initialize()
    engine.warm_start()
    steps = [engine.dispatch("step", workload.batch(rows(step)))() for step in (1, 2)]
    batches = [workload.batch(rows(1 + at, "eval")) for at in range(0 if mesh else corpus.batches_to_evaluate(BATCH))]
    held_out = [engine.dispatch("evaluate", batch)()["loss"] for batch in batches]
    return steps, held_out, workload._sharded_export(engine.state), engine


def write(export, folder):
    contents = {file: export.gather(file, keep=True)() for file in export.weight_files} | export.other_files()
    for file, content in contents.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    return train_in_jax(folder)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_flops_that_a_step_reports_are_those_of_its_programs_products(folder, lora_rank):
    import jax

    from pipelines.workloads.finetune import Finetune
    from tpu_ray.fit.flops import count_flops

    settings = SETTINGS | {"lora_rank": lora_rank, "remat": "none"}
    workload = Finetune(str(folder / "model"), examples(folder), 2, "base/name", **settings)
    config, state, batch = workload.config, workload.init(0), workload.batch(rows(1))
    traced = count_flops(jax.make_jaxpr(workload.step)(state, batch)).count
    # Plain attention scores every key of the row, and padding is computed like any token.
    assert config.model_flops(np.full((BATCH, 128), 128.0), lora_rank) == pytest.approx(traced, rel=0.01)
    seen = [own[:length] + 1.0 for own, length in zip(batch["positions"], batch["lengths"], strict=True)]
    reported = jax.jit(lambda *inputs: workload.step(*inputs)[1]["model_flops"])(state, batch)
    assert reported == pytest.approx(config.model_flops(np.concatenate(seen), lora_rank))
    assert reported < traced / 2


def test_the_loss_is_the_mean_over_counted_tokens_however_the_rows_are_filled_or_split(folder, plain):
    steps, held_out, _, _ = train_in_jax(folder, shares_rows=False, microbatches=4)
    assert plain[0][0]["loss"] == pytest.approx(transformers_loss(*load(folder / "model"), TRAIN), abs=1e-5)
    assert plain[0][1]["loss"] < plain[0][0]["loss"] - 0.1
    for packed, apart in zip(plain[0], steps, strict=True):
        assert (apart["loss"], apart["grad_norm"]) == pytest.approx((packed["loss"], packed["grad_norm"]), abs=1e-4)
    assert (len(plain[1]), len(held_out)) == (1, 2)
    assert np.mean(held_out) == pytest.approx(plain[1][0], abs=1e-4)


def test_the_export_is_in_bounded_files_that_transformers_loads(folder, plain, tmp_path, monkeypatch):
    import jax
    from jax.experimental.layout import Format
    from jax.experimental.layout import Layout as MemoryLayout

    from pipelines.workloads import hf_export

    monkeypatch.setattr(hf_export, "MAX_FILE_BYTES", 50_000)
    export = plain[3]._workload._sharded_export(plain[3].state)
    gather = export._gather

    def by_column(*arguments):
        """As a TPU may keep a matrix."""
        array = gather(*arguments)
        return jax.device_put(array, Format(MemoryLayout(tuple(range(array.ndim))[::-1]), array.sharding))

    monkeypatch.setattr(export, "_gather", by_column)
    write(export, tmp_path)
    sizes = [file.stat().st_size for file in tmp_path.glob("model-*-of-*.safetensors")]
    assert len(sizes) > 2
    assert max(sizes) < 50_000 + 4096
    assert transformers_loss(*load(tmp_path), HELD_OUT) == pytest.approx(plain[1][0], abs=1e-5)


def test_lora_trains_an_adapter_that_peft_loads_and_the_folder_has_it_merged(folder, tmp_path):
    from peft import PeftModel

    steps, [held_out], export, _ = train_in_jax(folder, lora_rank=4, lora_alpha=12)
    original, tokenizer = load(folder / "model")
    assert steps[0]["loss"] == pytest.approx(transformers_loss(original, tokenizer, TRAIN), abs=1e-5)
    assert held_out < transformers_loss(original, tokenizer, HELD_OUT) - 0.1
    assert transformers_loss(*load(write(export, tmp_path)), HELD_OUT) == pytest.approx(held_out, abs=1e-5)
    adapted = PeftModel.from_pretrained(original, tmp_path / "adapter")
    assert transformers_loss(adapted, tokenizer, HELD_OUT) == pytest.approx(held_out, abs=1e-5)
    assert adapted.peft_config["default"].base_model_name_or_path == "base/name"


def test_bfloat16_computes_and_exports_in_it_and_keeps_float32_weights(folder, plain, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    steps, _, export, engine = train_in_jax(folder, compute_dtype="bfloat16")
    assert 1e-5 < abs(steps[0]["loss"] - plain[0][0]["loss"]) < 0.05
    assert engine.state["params"]["embedding"].dtype == np.float32
    assert AutoModelForCausalLM.from_pretrained(write(export, tmp_path)).dtype == torch.bfloat16


def on_eight_devices(folder):
    """The first tensor axis splits the keys and values, and the second is longer than they are many."""
    found = []
    for mesh in ({"fsdp": 4, "tensor": 2}, {"data": 2, "tensor": 4}):
        steps, _, _, engine = train_in_jax(Path(folder), mesh=mesh, microbatches=2)
        kernels = [engine.state["params"]["layers"][name]["kernel"] for name in ("q_proj", "k_proj", "down_proj")]
        found.append([[own["loss"] for own in steps], [own.size // own.addressable_data(0).size for own in kernels]])
    print(json.dumps(found))


def test_any_mesh_gives_the_same_losses_with_sharded_weights(folder, plain):
    code = f"from {__name__} import *; on_eight_devices({str(folder)!r})"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    found = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=env))
    assert [parts for _, parts in found] == [[8, 8, 8], [4, 1, 4]]
    for losses, _ in found:
        assert losses == pytest.approx([own["loss"] for own in plain[0]], abs=1e-4)


def test_the_rate_warms_up_and_decays_over_the_run_unless_told_otherwise():
    from pipelines.workloads.finetune import learning_rate

    usual = learning_rate(FineTuning(**SETTINGS | {"learning_rate": None, "warmup_steps": None}), 4096, 80)
    assert list(usual(np.array([0, 4, 42, 80])) / 2e-5) == pytest.approx([0.2, 1, 0.55, 0.1])
    given = learning_rate(FineTuning(**SETTINGS, decay_steps=10), 4096, 80)
    assert list(given(np.array([0, 5, 10, 80]))) == pytest.approx([0.01, 0.0055, 0.001, 0.001])


def train_in_torch(folder, *, shares_rows=True, **settings):
    import torch

    from pipelines.workloads.hf_causal_lm import HfCausalLm

    workload = HfCausalLm(str(folder / "model"), examples(folder, shares_rows=shares_rows), **SETTINGS | settings)
    state = workload.init(0)
    batches = [{name: torch.tensor(own) for name, own in workload.batch(rows(step)).items()} for step in (1, 2)]
    return [{name: float(own) for name, own in workload.step(state, batch)[1].items()} for batch in batches]


def test_hf_causal_lm_takes_the_same_steps_packed_or_not_and_in_microbatches(folder, plain):
    for options in ({}, {"shares_rows": False, "microbatches": 4}):
        for theirs, ours in zip(train_in_torch(folder, **options), plain[0], strict=True):
            assert (theirs["loss"], theirs["grad_norm"]) == pytest.approx((ours["loss"], ours["grad_norm"]), abs=1e-4)
    assert 1e-5 < abs(train_in_torch(folder, compute_dtype="bfloat16")[0]["loss"] - plain[0][0]["loss"]) < 0.05


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [("mistral", {"sliding_window": 5}, "sliding window of 5"), ("bloom", {}, "attention")],
)
def test_hf_causal_lm_refuses_to_pack_for_a_model_that_would_mix_examples(tmp_path, kind, changes, cause):
    write_model(tmp_path / "model", kind, **changes)
    write_records(tmp_path / "train.jsonl", TRAIN)
    write_records(tmp_path / "held.jsonl", HELD_OUT)
    with pytest.raises(InputError, match=f"{cause}.*data.pack=false"):
        train_in_torch(tmp_path)
    expected = transformers_loss(*load(tmp_path / "model"), TRAIN)
    assert train_in_torch(tmp_path, shares_rows=False)[0]["loss"] == pytest.approx(expected, abs=1e-5)
