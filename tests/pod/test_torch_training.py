"""Plain PyTorch workloads, trained by the pipeline on emulated pods."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import yaml

import tpu_ray
from pipelines.data.prepare import prepare_corpus
from pipelines.data.pretrained import Pretrained
from pipelines.data.pretrained_tokenizer import PretrainedTokenizer
from pipelines.serving.pyfunc import load
from pipelines.serving.request import Request
from tests.fetch_models import MODEL
from tests.greedy import greedy
from tests.pod.commands import REPOSITORY
from tests.pod.test_own_model import steps_that_xprof_shows
from tpu_ray.deploy.connect import joined
from tpu_ray.workload import Rows

EXAMPLE = REPOSITORY / "docs/examples/torch"
TEXT = REPOSITORY / "LICENSE"


def rows(step, split, batch_size):
    return Rows(0, step, split, batch_size, tuple(range(batch_size)))


def test_torch_lm_matches_on_two_slices_and_plain_pytorch(user, v4_32, v4_8, tmp_path):
    job = ("workload=torch_lm", f"data.path={TEXT}", "train.steps=8", "pipeline.stages=[train,register]")
    large = user.pipeline(*job, "slice=v4-32", f"cluster={v4_32}", "train.sharding=fsdp")
    small = user.pipeline(*job, "slice=v4-8", f"cluster={v4_8}")

    import torch

    from pipelines.workloads.torch_lm import TorchLm

    model = yaml.safe_load((REPOSITORY / "conf/model/tiny.yaml").read_text())
    workload = TorchLm(model, prepare_corpus(TEXT, min_tokens=65, cache_dir=tmp_path))
    state = workload.init(0)
    plain = [workload.step(state, torch.tensor(workload.batch(rows(step, "train", 32))))[1] for step in range(1, 9)]
    assert plain[-1]["loss"] < plain[0]["loss"] - 2
    for run in (large.finish(), small.finish()):
        steps = [event["metrics"] for event in run.events("step")]
        for name in ("loss", "grad_norm"):
            assert [step[f"train/{name}"] for step in steps] == pytest.approx(
                [own[name].item() for own in plain], abs=1e-3
            )
        assert steps[0]["train/tokens_per_s"] * steps[0]["train/step_time_s"] == pytest.approx(32 * 64)
        assert steps[0]["train/model_flops"] == pytest.approx(float(plain[0]["model_flops"]))
        assert len(run.events("compiled")) == 1
        assert run.summary["model_uri"].startswith("models:/torch_lm/")
        with np.load(f"{run.summary['model']}/weights.npz") as stored:
            for name, weight in state["model"].named_parameters():
                assert np.abs(stored[f"model/{name}"] - weight.detach().numpy()).mean() < 1e-3

    with torch.no_grad():
        expected = greedy(lambda *inputs: state["model"](*map(torch.tensor, inputs)), "Licen", 3, 64)
    assert load(Path(large.summary["model"])).generate(Request("Licen", 3)).text == expected


def test_the_example_recovers_and_resumes_to_the_same_bits(user, two_v4_16, v4_8):
    def example(*overrides):
        job = ("--config-dir", EXAMPLE / "conf", "workload=torch_spirals", "train.sharding=fsdp", "checkpoint.every=4")
        return user.pipeline(*job, *overrides, cwd=EXAMPLE)

    on_two_hosts = ("slice=v4-16", f"cluster={two_v4_16}")
    undisturbed = example(*on_two_hosts, "train.steps=16")
    killing = ("fault=kill:host1:step7", "checkpoint.snapshot_every=3")
    killed = example(*on_two_hosts, "train.steps=10", *killing, "pipeline.stages=[train]").finish()
    resumed = example(*on_two_hosts, "train.steps=16", f"resume={killed.folder}", "pipeline.stages=[train]").finish()
    expected = dict(undisturbed.finish().losses)
    assert undisturbed.summary["eval"]["loss"] < expected[1] / 2
    assert [event["diagnosis"]["cause"] for event in killed.events("restart")] == ["host_crashed"]
    assert [(event["step"], event["source"]) for event in killed.events("restored")] == [(6, "memory")]
    assert [step for step, _ in resumed.losses] == list(range(11, 17))
    assert all(loss == expected[step] for step, loss in killed.losses + resumed.losses)
    assert resumed.summary["state_digest"] == undisturbed.summary["state_digest"]

    elsewhere = example("slice=v4-8", f"cluster={v4_8}", "train.steps=16", f"resume={undisturbed.folder}").finish()
    assert elsewhere.summary["state_digest"] == undisturbed.summary["state_digest"]
    assert elsewhere.summary["eval"]["loss"] == pytest.approx(undisturbed.summary["eval"]["loss"], abs=1e-5)

    import torch

    exported = [torch.load(run.folder / "model/spirals.pt") for run in (undisturbed, elsewhere)]
    assert exported[0]["2.weight"].shape == (64, 64)
    torch.testing.assert_close(*exported, rtol=0, atol=0)


def test_a_mesh_existing_weights_an_iterator_evaluations_and_a_profile_through_a_restart(two_v4_16, tmp_path):
    import torch
    from safetensors.torch import save_file

    from tests.pod.workloads.torch_tuned import POINTS, Tuned, network

    model, workload = network(), partial(Tuned, tmp_path / "model.safetensors")
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    config = partial(tpu_ray.TrainConfig, batch_size=16, eval_batches=1, eval_every=3)
    with joined(two_v4_16), tpu_ray.reserve("v4-16", framework="torch_xla") as gang:
        saving = {"checkpoint_dir": tmp_path / "saved", "checkpoint_every": 2, "fault": "kill:host1:step4"}
        saving["snapshot_every"] = "off"
        tracing = {"output_dir": tmp_path / "out", "profile_start": 5, "profile_steps": 2}
        result = tpu_ray.train(gang, workload, config(steps=6, mesh={"fsdp": -1, "tensor": 2}, **saving, **tracing))
        again = tpu_ray.train(
            gang, workload, config(steps=1, mesh={"fsdp": 2, "tensor": 4}, init_from=tmp_path / "saved")
        )

    state, batches = (
        {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01)},
        torch.tensor(POINTS).split(16),
    )
    losses, errors = [], {}
    for step in range(7):
        if step:
            losses.append(workload().step(state, batches[(step - 1) % 4])[1]["loss"].item())
        if step % 3 == 0:
            errors[step] = workload().evaluate(state, batches[0])["error"]["absolute"].item()
    assert (result.restarts, result.losses) == (1, pytest.approx(losses, abs=1e-5))
    assert {step: own["error/absolute"] for step, own in result.evals.items()} == pytest.approx(errors, abs=1e-5)
    assert again.evals[0] == pytest.approx(result.eval, abs=1e-6)
    assert steps_that_xprof_shows(f"xprof --logdir {tmp_path}/out/profile") == {"host0": [5, 6], "host1": [5, 6]}


@pytest.fixture
def offline_hub():
    """Variables for a user whose cache of models is the developer's, and who never calls the hub."""
    from huggingface_hub import constants, try_to_load_from_cache

    assert try_to_load_from_cache(MODEL, "model.safetensors"), "First run: python -m tests.fetch_models"
    return {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}


def test_fine_tuning_distilgpt2_lowers_the_held_out_loss(user, v4_8, offline_hub, tmp_path):
    job = ("workload=hf_causal_lm", f"workload.model={MODEL}", f"data.path={TEXT}", "workload.seq_len=16")
    short = ("train.steps=3", "train.batch_size=4", "train.sharding=fsdp", "pipeline.stages=[train,register]")
    run = user.pipeline(*job, *short, "slice=v4-8", f"cluster={v4_8}", env=offline_hub).finish()

    import torch
    from huggingface_hub import try_to_load_from_cache
    from transformers import AutoModelForCausalLM, AutoTokenizer

    original, tuned = try_to_load_from_cache(MODEL, "config.json").removesuffix("config.json"), run.summary["model"]
    tokenizer = PretrainedTokenizer(Pretrained.find(original))
    assert AutoTokenizer.from_pretrained(tuned).encode("Licensed work") == tokenizer.encode("Licensed work").tolist()
    corpus = prepare_corpus(TEXT, min_tokens=17, cache_dir=tmp_path, tokenizer=tokenizer)
    held_out = torch.tensor(corpus.windows(rows(1, "eval", 16), 17)).long()
    with torch.no_grad():
        before, after = (
            AutoModelForCausalLM.from_pretrained(own)(held_out, labels=held_out).loss for own in (original, tuned)
        )
    print(f"held-out loss: {before:.4f} -> {after:.4f}")
    assert after < before - 0.05

    import mlflow.pyfunc

    tokens, model = tokenizer.encode("Licensed under").tolist(), AutoModelForCausalLM.from_pretrained(tuned)
    for _ in range(4):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    assert run.summary["model_uri"] == "models:/hf_causal_lm/1"
    registered = mlflow.pyfunc.load_model(user.mlflow().get_model_version_download_uri("hf_causal_lm", "1"))
    [text] = registered.predict(["Licensed under"], {"max_new_tokens": 4})
    assert f"Licensed under{text}" == AutoTokenizer.from_pretrained(tuned).decode(tokens)


def test_a_hugging_face_model_tuned_on_two_hosts_is_registered_with_its_weights(user, two_v4_16, offline_hub, tmp_path):
    import mlflow.pyfunc
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

    config = GPT2Config(n_positions=32, n_embd=8, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    original = AutoModelForCausalLM.from_config(config)
    original.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(MODEL, local_files_only=True).save_pretrained(tmp_path)
    job = ("workload=hf_causal_lm", f"workload.model={tmp_path}", f"data.path={TEXT}", "workload.seq_len=8")
    short = ("train.steps=2", "train.batch_size=8", "train.sharding=fsdp", "pipeline.stages=[train,register]")
    where = ("slice=v4-16", f"cluster={two_v4_16}", "register.name=on_two_hosts")
    run = user.pipeline(*job, *short, *where, "workload.learning_rate=0.01", env=offline_hub).finish()

    stored = user.mlflow().get_model_version_download_uri("on_two_hosts", "1")
    tuned = AutoModelForCausalLM.from_pretrained(stored.removeprefix("file://"))
    for before, after in zip(original.parameters(), tuned.parameters(), strict=True):
        assert 0 < torch.max(abs(after - before)) < 0.02  # Two steps of AdamW.
    assert len(mlflow.pyfunc.load_model(stored).predict(["Licensed under"], {"max_new_tokens": 2})) == 1
    logged = user.mlflow().get_run(run.summary["mlflow_run_id"]).data.params
    assert (logged["workload.seq_len"], "model.width" in logged) == ("8", False)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("workload.model=nobody/no-such-model", "can't be fetched from the Hugging Face hub"),
        ("workload.seq_len=2048", "takes at most 1024 tokens"),
    ],
)
def test_a_bad_model_is_refused_before_there_is_a_cluster(user, offline_hub, override, cause):
    run = user.pipeline("slice=v4-8", "cluster=emulate", "workload=hf_causal_lm", override, env=offline_hub).finish(2)
    assert cause in run.stderr
    assert "Traceback" not in run.output
    assert "Emulating" not in run.output


def test_the_manual_shows_the_example_as_it_is():
    page = (REPOSITORY / "docs/torch_workloads.md").read_text()
    assert (EXAMPLE / "torch_spirals.py").read_text() in page
    assert (EXAMPLE / "conf/workload/torch_spirals.yaml").read_text() in page
