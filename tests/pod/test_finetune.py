"""From chats to a fine-tuned model on two hosts, and on to an OpenAI client, with transformers as the referee."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pipelines.serving.pyfunc import LanguageModel
from pipelines.serving.pyfunc import load as load_stored
from pipelines.serving.request import Request
from pipelines.serving.source import ModelSource
from tests.pod.test_serving import post, url_of
from tests.small_models import chats, load, transformers_answer, transformers_loss, write_model, write_records
from tests.standins.gcs import fake_gcs
from tpu_ray.core import files

HELD_OUT = chats(50, seed=1)


@pytest.fixture(scope="module")
def owner(new_user):
    owner = new_user()
    write_model(owner.folder / "base", "qwen2")
    (owner.folder / "set").mkdir()
    write_records(owner.folder / "set/train.jsonl", chats(60))
    write_records(owner.folder / "set/test.jsonl", HELD_OUT)
    (owner.folder / "set/README.md").write_text("Chats")
    return owner


def tune(owner, cluster, *overrides, workload="finetune"):
    job = (f"workload={workload}", "workload.model=./base", "data.path=set", "workload.compute_dtype=float32")
    schedule = ("train.epochs=2", "train.batch_size=16", "train.eval_every=100", "workload.learning_rate=0.01")
    return owner.pipeline("+slice=v4-16", f"cluster={cluster}", *job, *schedule, *overrides)


def assert_held_out_losses_are_transformers_own(owner, run, model):
    before, after = (event["metrics"]["eval/loss"] for event in run.events("evaluated"))
    assert before == pytest.approx(transformers_loss(*load(owner.folder / "base"), HELD_OUT), abs=1e-3)
    assert after == pytest.approx(transformers_loss(*load(model), HELD_OUT), abs=1e-3)
    assert run.summary["eval"]["loss"] == after < before - 0.3


def assert_the_adapter_gives_the_same(owner, run, model):
    from peft import PeftModel

    original, tokenizer = load(owner.folder / "base")
    adapted = PeftModel.from_pretrained(original, model / "adapter")
    assert transformers_loss(adapted, tokenizer, HELD_OUT) == pytest.approx(run.summary["eval"]["loss"], abs=1e-3)


@pytest.fixture(scope="module")
def full(owner, two_v4_16):
    return tune(owner, two_v4_16, "register.name=tuned").finish()


def test_a_full_fine_tune_says_what_it_read_and_has_transformers_losses(owner, full):
    assert_held_out_losses_are_transformers_own(owner, full, full.folder / "model")
    for line in (
        "Data: train.jsonl in",
        "field messages",
        "Held out: test.jsonl",
        "Left out: README.md",
        "has 2 epoch",
    ):
        assert line in full.stdout
        assert line in "\n".join(full.summary["data"])
    assert full.summary["model"] == str(full.folder / "model")


def test_a_finished_run_goes_on_for_another_epoch_and_its_model_comes_through_the_driver(owner, full, two_v4_16):
    run = tune(owner, two_v4_16, "train.epochs=3", f"resume={full.folder}", "pipeline.stages=[train,evaluate]").finish()
    steps = full.summary["steps"]
    assert [step for step, _ in run.losses] == list(range(steps + 1, steps * 3 // 2 + 1))
    expected = transformers_loss(*load(run.folder / "model"), HELD_OUT)
    assert run.summary["eval"]["loss"] == pytest.approx(expected, abs=1e-3)
    assert run.summary["eval"]["loss"] < full.summary["eval"]["loss"]


def test_lora_recovers_on_a_mesh_and_goes_from_a_bucket_to_a_bucket(owner, two_v4_16, tmp_path):
    lora = ("workload.lora_rank=4", "workload.microbatches=2", "train.mesh={fsdp:-1,tensor:2}", "checkpoint.every=2")
    large = ("register.max_gib=0", "checkpoint.dir=gs://bucket/run", "register.name=by_location")
    with fake_gcs() as gcs:
        for file in (owner.folder / "base").iterdir():
            gcs.put(f"bucket/base/{file.name}", file.read_bytes())
        cloud = ("workload.model=gs://bucket/base", *(f"runtime.env.{name}={own}" for name, own in gcs.env.items()))
        # Only the start of the second save makes sure that the first is whole.
        killing = ("train.epochs=3", "fault=kill:host1:step6", "checkpoint.snapshot_every=off")
        run = tune(owner, two_v4_16, *lora, *large, *cloud, *killing).finish()
        location = run.summary["model"]
        fetched = ModelSource("models:/by_location/1", owner.tracking_uri).fetch(tmp_path / "scratch")
        served = LanguageModel(fetched.model).generate(Request("you may", 5))
        files.cloud().get(f"{location}/", f"{tmp_path}/model/", recursive=True)
    assert location.startswith("gs://bucket/run/models/")
    assert owner.mlflow().get_model_version("by_location", "1").source == fetched.model.location == location
    assert not list(run.folder.rglob("*.safetensors"))
    assert served == load_stored(tmp_path / "model").generate(Request("you may", 5))
    assert_held_out_losses_are_transformers_own(owner, run, tmp_path / "model")
    assert_the_adapter_gives_the_same(owner, run, tmp_path / "model")
    assert run.summary["restarts"] == 1
    assert [event["step"] for event in run.events("restored")] in ([2], [4])
    assert len(run.losses) > len(dict(run.losses)) == len(set(run.losses)) == run.summary["steps"]


def test_hf_causal_lm_does_the_same_with_lora(owner, two_v4_16, tmp_path):
    options = ("workload.seq_len=128", "workload.lora_rank=4", "workload.microbatches=2", "workload.warmup_steps=0")
    large = ("register.max_gib=0", f"checkpoint.dir={tmp_path}", "pipeline.stages=[train,evaluate]")
    run = tune(owner, two_v4_16, *options, *large, workload="hf_causal_lm").finish()
    assert_held_out_losses_are_transformers_own(owner, run, run.folder / "model")
    assert_the_adapter_gives_the_same(owner, run, run.folder / "model")
    assert Path(run.summary["model"]).parent == tmp_path / "models"
    assert not run.events("warning")


def test_the_openai_client_gets_transformers_text_from_a_slice_alone_streamed_and_in_a_crowd(owner, full, two_v4_16):
    import openai

    arguments = shlex.split(full.summary["serve_command"])[1:]
    command = owner.python(*arguments, "--slice", "v4-16", "--cluster", two_v4_16, "--port", "0")
    try:
        referee, questions = load(full.summary["model"]), [own["messages"][:-1] for own in chats(8, seed=2)]
        expected = [transformers_answer(*referee, messages, 10)[0] for messages in questions]
        assert len(set(expected)) > 2, "a model that writes the same after any prompt would prove little"
        url = url_of(command)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        command.wait_for(lambda: f'base_url="{url}/v1"' in command.stdout)

        def ask(messages, **options):
            return client.chat.completions.create(
                model="tuned", messages=messages, max_tokens=10, temperature=0, **options
            )

        assert ask(questions[0]).choices[0].message.content == expected[0]
        assert "".join(part.choices[0].delta.content for part in ask(questions[1], stream=True)) == expected[1]
        with ThreadPoolExecutor(8) as crowd:
            assert [own.choices[0].message.content for own in crowd.map(ask, questions)] == expected
        prompt = referee[1].apply_chat_template(questions[0], add_generation_prompt=True, tokenize=False)
        assert json.loads(post(url, {"prompt": prompt, "max_new_tokens": 10})[1])["text"] == expected[0]
    finally:
        command.process.terminate()
        command.process.wait(60)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["train.steps=3"], "Set either it or train.steps"),
        (["workload.microbatches=4"], "train.batch_size must be a multiple of 32"),
        (["workload.seq_len=8"], "too long for workload.seq_len=8"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_there_is_a_cluster(owner, overrides, cause):
    assert cause in tune(owner, "127.0.0.1:9", *overrides).finish(2).stderr
