"""The openai package against the replica's routes and a small model, with no cluster."""

import ast
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import ray
import yaml

from pipelines.serving.engine import Engine
from pipelines.serving.hosted import OnCpu
from pipelines.serving.loading import StoredModel
from pipelines.serving.routes import Routes
from pipelines.serving.source import ModelSource
from pipelines.serving.vllm_config import vllm_config
from tests.small_models import chats, load, transformers_answer, write_model
from tests.unit.test_stored_model import write_version_1
from tpu_ray import GangError
from tpu_ray.core.errors import Cause, Diagnosis, InputError

pytestmark = pytest.mark.slow

QUESTION = chats(1)[0]["messages"][:1]


@contextmanager
def client_of(model):
    import openai
    import uvicorn
    from starlette.requests import Request

    routes = Routes(Engine(model), ["small"])

    async def application(scope, receive, send):
        await (await routes.answer(Request(scope, receive)))(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(application, lifespan="off", log_level="error", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread, port = threading.Thread(target=server.run, args=([listening],)), listening.getsockname()[1]
        thread.start()
        try:
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=60)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "qwen3", head_dim=8)


@pytest.fixture(scope="module")
def model(folder):
    return OnCpu(StoredModel.open(str(folder)))


@pytest.fixture(scope="module")
def client(model):
    with client_of(model) as client:
        yield client


def chat(client, messages=QUESTION, **options):
    return client.chat.completions.create(**{"model": "small", "messages": messages, "max_tokens": 12, **options})


def test_the_greedy_text_is_transformers_own_whole_and_streamed_as_the_cache_grows(client, folder):
    messages = [{"role": "user", "content": [{"type": "text", "text": "any of 42, " * 38}]}]
    text, prompt, new = transformers_answer(*load(folder), [{"role": "user", "content": "any of 42, " * 38}], 20)
    assert prompt < 256 < prompt + new
    whole = chat(client, messages, temperature=0, max_tokens=20)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt, new)
    *parts, last = chat(
        client, messages, temperature=0, max_tokens=20, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(part.choices[0].delta.content for part in parts) == text
    assert (parts[0].choices[0].delta.role, parts[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (len(parts) > 5, last.usage) == (True, whole.usage)
    assert [own.id for own in client.models.list()] == [client.models.retrieve("small").id] == ["small"]


def test_completions_take_several_prompts_and_stop_before_a_stop(client):
    def complete(prompt, **options):
        return client.completions.create(model="small", prompt=prompt, temperature=0, **options)

    both, [first], [second] = (
        complete(["you may", "the work"]),
        complete("you may").choices,
        complete("the work").choices,
    )
    assert [own.text for own in both.choices] == [first.text, second.text]
    assert both.usage.completion_tokens == 32
    stop = next(own for own in first.text[4:] if own.isascii())
    [cut] = complete("you may", stop=["never", stop]).choices
    assert (cut.text, cut.finish_reason) == (first.text.partition(stop)[0], "stop")
    assert "".join(part.choices[0].text for part in complete("you may", stop=stop, stream=True)) == cut.text


def test_concurrent_requests_share_steps_and_a_seed_gives_the_same_text_among_them(client, model, monkeypatch):
    def text(seed):
        return chat(client, seed=seed, top_p=0.9).choices[0].message.content

    alone, sizes, advance = list(map(text, range(8))), [], model._decoder.advance
    joined = threading.Semaphore(0)
    encode = model.vocabulary.encode_chat

    def held_until_all_have_come(step):
        for _ in range(0 if sizes else 8):
            assert joined.acquire(timeout=30)
        sizes.append(len(step.feeds))
        return advance(step)

    monkeypatch.setattr(model.vocabulary, "encode_chat", lambda messages: (encode(messages), joined.release())[0])
    monkeypatch.setattr(model._decoder, "advance", held_until_all_have_come)
    with ThreadPoolExecutor(8) as crowd:
        assert list(crowd.map(text, range(8))) == alone
    assert (len(set(alone)), max(sizes)) == (8, 8)


@pytest.mark.parametrize(
    ("options", "status", "param", "cause"),
    [
        ({"model": "gpt-4"}, 404, "model", "serves 'small'"),
        ({"temperature": -1}, 400, "temperature", "greater than or equal to 0"),
        ({"max_tokens": 600}, 400, "messages", "context is 512 tokens"),
        ({"messages": []}, 400, "messages", "at least 1"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages", "must be text"),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty", "not supported"),
        ({"extra_body": {"top_k": 3}}, 400, "top_k", "no argument that is supported"),
        ({"stop": [""], "stream": True}, 400, "stop", "string"),
    ],
)
def test_a_bad_request_gets_openais_form_of_error(client, options, status, param, cause):
    import openai

    with pytest.raises(openai.APIStatusError, match=cause) as refusal:
        chat(client, **options)
    assert (refusal.value.status_code, refusal.value.param, refusal.value.type) == (
        status,
        param,
        "invalid_request_error",
    )
    assert chat(client, frequency_penalty=0, user="someone", stop=None, max_tokens=1).usage.completion_tokens == 1


def test_a_failed_step_ends_its_requests_with_an_error_also_in_mid_stream(client, model, monkeypatch):
    import openai

    def lost(weights, cache, inputs):
        cache[0].delete()  # As a pass does that has been given it.
        raise GangError(Diagnosis(Cause.HOST_LOST, "host 1 is gone", "Wait."))

    with monkeypatch.context() as patch:
        patch.setattr(model._decoder, "_read", lost)
        with pytest.raises(openai.InternalServerError, match="host 1 is gone"):
            chat(client)
        with pytest.raises(openai.APIError, match="host 1 is gone"):
            list(chat(client, stream=True))
    assert chat(client, max_tokens=1).usage.completion_tokens == 1


def test_the_reference_model_completes_and_says_that_it_cannot_chat(tmp_path):
    import openai

    write_version_1(tmp_path)
    with client_of(OnCpu(StoredModel.open(str(tmp_path)))) as client:
        answer = client.completions.create(model="small", prompt="xa", temperature=0)
        assert (answer.choices[0].text, answer.choices[0].finish_reason, answer.usage.total_tokens) == ("bc", "stop", 5)
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            chat(client)


def test_another_architecture_chats_through_transformers_and_only_on_the_cpu(tmp_path):
    write_model(tmp_path, "gpt2")
    with client_of(OnCpu(StoredModel.open(str(tmp_path)))) as client:
        assert (
            chat(client, temperature=0).choices[0].message.content
            == transformers_answer(*load(tmp_path), QUESTION, 12)[0]
        )
    with pytest.raises(InputError, match=r"is a GPT2LMHeadModel.*only on the CPU"):
        ModelSource(str(tmp_path), slice="v4-8").fetch(tmp_path)


def fields_in_rays_source(file, name):
    """`ray.serve.llm` can't be imported without vLLM."""
    source = ast.parse((Path(ray.__file__).parent / "llm/_internal" / file).read_text())
    [found] = [node for node in ast.walk(source) if isinstance(node, ast.ClassDef) and node.name == name]
    return {node.target.id for node in found.body if isinstance(node, ast.AnnAssign)}


@pytest.mark.parametrize(("slice_name", "hosts"), [("v4-16", 2), ("v5e-8", 1), ("v6e-16", 4)])
def test_the_config_for_vllm_says_that_it_was_not_run_and_agrees_with_rays_source(folder, slice_name, hosts):
    from ray.serve.schema import ServeDeploySchema
    from ray.util import accelerators, tpu

    text = vllm_config(ModelSource(str(folder), slice=slice_name))
    [application] = ServeDeploySchema(**yaml.safe_load(text)).applications
    [config] = application.args["llm_configs"]
    assert text.startswith("# NOT RUN")
    assert ("do not divide the model's 8 heads" in text) == (hosts == 4)
    assert "def build_openai_app(" in (Path(ray.__file__).parent / "serve/llm/__init__.py").read_text()
    for part, file, name in (
        (application.args, "serve/core/ingress/builder.py", "LLMServingArgs"),
        (config, "serve/core/configs/llm_config.py", "LLMConfig"),
        (config["model_loading_config"], "serve/core/configs/llm_config.py", "ModelLoadingConfig"),
        (config["accelerator_config"], "serve/core/configs/accelerators.py", "TPUConfig"),
    ):
        assert set(part) <= fields_in_rays_source(file, name)
    assert config["accelerator_type"] in vars(accelerators).values()
    assert config["model_loading_config"]["model_source"] == str(folder)
    version, topology = (
        tpu.get_tpu_version_from_type(config["accelerator_type"]),
        config["accelerator_config"]["topology"],
    )
    assert config["engine_kwargs"]["tensor_parallel_size"] == hosts * tpu.get_chips_per_host(topology, version)
    assert ("runtime_env" in config) == (hosts > 1)
