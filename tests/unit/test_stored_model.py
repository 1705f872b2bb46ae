"""Stored language models, held against the models that training uses. No cluster."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from pipelines.serving.pyfunc import load
from pipelines.serving.request import Completion, Request, TooLarge
from pipelines.serving.stored import MANIFEST, WEIGHTS, Architecture, Manifest
from tests.greedy import greedy, jax_losses, tiny_model
from tpu_ray.core.errors import InputError

# On both sides of a block of the prompt, and up to the last position.
PROMPTS = ["d", "def main(", "é" * 16, "x" * 33, "import os, sys; " * 2 + "ab", "0123456789" * 4 + "1234567"]
BYTES = SimpleNamespace(vocab_size=256)


def store(folder, kind, config, weights):
    np.savez(folder / WEIGHTS, **weights)
    parts = (config.num_layers, config.num_heads, config.num_kv_heads, config.rope_base, config.compute_dtype)
    Manifest(kind, config.seq_len, Architecture(*parts)).write(folder)
    assert sum(array.size for array in weights.values()) == config.num_weights(256)
    return load(folder)


def shaken(array, rng):
    """A fresh model's scales are all 1, so a mix-up among them would not show."""
    return np.asarray(array) * rng.uniform(0.5, 1.5, array.shape).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"scan_layers": False, "tie_embeddings": True, "vocab_size": 300}])
def test_a_jax_model_continues_prompts_of_any_length_as_its_own_code_does_and_compiles_once(tmp_path, changes, caplog):
    import jax

    from pipelines.workloads.jax_lm import JaxLm

    workload, rng = JaxLm(tiny_model(seq_len=48, rope_base=50.0, **changes), BYTES), np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: shaken(leaf, rng), jax.jit(lambda: workload.init(0)["params"])())
    leaves = jax.tree.leaves_with_path({"params": params})
    weights = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
    model = store(tmp_path, "jax_lm", workload.config, weights)
    with jax.log_compiles():
        answers = [model.generate(Request(prompt, min(6, 48 - len(prompt.encode())))).text for prompt in PROMPTS]
        assert "Compiling" not in caplog.text
        losses = jax_losses(workload.config, params)
        assert answers == [greedy(losses, prompt, 6, 48) for prompt in PROMPTS]
        assert "Compiling" in caplog.text


@pytest.mark.slow
def test_a_torch_model_with_tied_embeddings_does_too(tmp_path):
    import torch

    from pipelines.workloads.torch_lm import TorchLm

    workload, rng = TorchLm(tiny_model(seq_len=48, tie_embeddings=True), BYTES), np.random.default_rng(0)
    own = workload.init(0)["model"].requires_grad_(False)
    for weight in own.parameters():
        weight.copy_(torch.tensor(shaken(weight, rng)))
    weights = {f"model/{name}": weight.numpy() for name, weight in own.named_parameters()}
    model = store(tmp_path, "torch_lm", workload.config, weights)
    for prompt in PROMPTS[1::2]:
        expected = greedy(lambda tokens, targets: own(torch.tensor(tokens), torch.tensor(targets)), prompt, 3, 48)
        assert model.generate(Request(prompt, min(3, 48 - len(prompt.encode())))).text == expected


def write_version_1(folder, dtype="float32"):
    """Spelled out, and never to be changed: this is what users have in their registries.

    Its layer adds nothing, and it maps a to b, b to c, c to the end of the text, and all else to z.
    """
    embedding, output = np.zeros((256, 4), np.float32), np.zeros((256, 4), np.float32)
    embedding[:, 3] = 1
    embedding[list(b"abc")] = np.eye(4)[:3]
    output[list(b"bc\0z")] = np.eye(4)
    weights = {"embedding": embedding, "output": output, "final_norm/scale": np.ones(4, np.float32)}
    layer = {
        "attention_norm/scale": (1, 4),
        "qkv/kernel": (1, 4, 8),
        "attention_out/kernel": (1, 4, 4),
        "mlp_norm/scale": (1, 4),
        "gate_up/kernel": (1, 4, 6),
        "mlp_out/kernel": (1, 3, 4),
    }
    weights |= {f"layers/{name}": np.zeros(shape, np.float32) for name, shape in layer.items()}
    np.savez(folder / "weights.npz", **{f"params/{name}": array for name, array in weights.items()})
    architecture = {"num_layers": 1, "num_heads": 2, "num_kv_heads": 1, "rope_base": 1e4, "compute_dtype": dtype}
    manifest = {"version": 1, "kind": "jax_lm", "context": 40, "architecture": architecture}
    (folder / "tpu_ray_model.json").write_text(json.dumps(manifest))
    (folder / "MLmodel").write_text("flavors: {python_function: {loader_module: pipelines.serving.pyfunc}}")


@pytest.mark.slow
def test_format_1_loads_in_mlflow(tmp_path):
    import mlflow.pyfunc
    import pandas

    write_version_1(tmp_path)
    assert mlflow.pyfunc.load_model(str(tmp_path)).predict(["xa", "q"]) == ["bc", "z" * 32]
    Manifest.read(tmp_path).write(tmp_path)
    signed = mlflow.pyfunc.load_model(str(tmp_path))
    for prompts in (["b"], "b", pandas.DataFrame({"prompt": ["b"]}), {"prompt": ["b"]}, np.array(["b"])):
        assert signed.predict(prompts) == ["c"]
    assert signed.predict(["xa", "q"], {"max_new_tokens": 3}) == ["bc", "zzz"]
    assert signed.predict(["q", "q" * 35]) == ["z" * 32, "z" * 5]
    with pytest.raises(TooLarge, match="at most 5"):
        signed.predict(["q" * 35], {"max_new_tokens": 32})
    with pytest.raises(mlflow.MlflowException, match="schema"):
        signed.predict([1.5])


@pytest.mark.slow
def test_mlflows_own_server_takes_the_model_in_the_local_environment(tmp_path):
    from mlflow.models.flavor_backend_registry import get_flavor_backend
    from mlflow.pyfunc import load_model, scoring_server

    write_version_1(tmp_path)
    Manifest.read(tmp_path).write(tmp_path)
    assert get_flavor_backend(str(tmp_path), env_manager="local").can_score_model()
    model = load_model(str(tmp_path))
    schema = model.metadata.get_input_schema()
    answer = scoring_server.invocations('{"inputs": ["xa"]}', "application/json", model, schema)
    assert json.loads(answer.response) == {"predictions": ["bc"]}


@pytest.mark.slow
def test_a_text_ends_where_the_model_ends_it_or_at_a_limit(tmp_path):
    write_version_1(tmp_path, "bfloat16")
    model = load(tmp_path)
    assert model.generate(Request("a")) == Completion("bc", 2, "stop")
    assert model.generate(Request("a", 2)) == Completion("bc", 2, "length")
    assert model.generate(Request("a\0", 1)) == Completion("z", 1, "length")
    assert model.generate(Request("q" * 39)) == Completion("z", 1, "length")
    for request, cause in ((Request("é" * 20), "has 40 tokens"), (Request("q" * 30, 11), "at most 10")):
        with pytest.raises(TooLarge, match=cause):
            model.generate(request)


@pytest.mark.slow
def test_a_hugging_face_export_is_recognized_and_continues_as_its_own_logits_say(tmp_path):
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = [f"▁w{number}" for number in range(50)]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    own = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=1.0, bos_token_id=None, eos_token_id=None)).eval()
    own.generation_config.update(repetition_penalty=50.0, no_repeat_ngram_size=1)
    own.save_pretrained(tmp_path)
    assert Manifest.of_hugging_face(tmp_path) is None
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    Manifest.of_hugging_face(tmp_path).write(tmp_path)

    tokens = [3, 4]
    for _ in range(14):
        tokens.append(int(own(torch.tensor([tokens])).logits[0, -1].argmax()))
    assert len(set(tokens)) < len(tokens), "without a repeat, the stored penalties would not show"
    model = load(tmp_path)
    assert model.generate(Request("w3 w4", 14)) == Completion("".join(f" w{own}" for own in tokens[2:]), 14, "length")
    with pytest.raises(TooLarge, match="at most 14"):
        model.generate(Request("w3 w4", 15))


@pytest.mark.parametrize(
    ("text", "cause"), [('{"version": 2}', "Upgrade tpu_ray"), ("{", "damaged"), ("[]", "damaged"), (None, "has no")]
)
def test_a_manifest_that_is_newer_damaged_or_missing_is_refused(tmp_path, text, cause):
    if text:
        (tmp_path / MANIFEST).write_text(text)
    with pytest.raises(InputError, match=cause):
        Manifest.read(tmp_path)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not JSON"),
        (b"\xff\x00\xfe", "not JSON"),
        pytest.param(b"[" * 100_000, "not JSON", id="deep"),
        (b'"text"', "not a JSON object"),
        (b"{}", "prompt must be"),
        (b'{"prompt": ["a"]}', "prompt must be"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "a", "max_tokens": 3}', "no field 'max_tokens'"),
        *((b'{"prompt": "a", "max_new_tokens": %s}' % bad, "whole number") for bad in (b"0", b"1.5", b"true", b"NaN")),
    ],
)
def test_a_malformed_request_is_told_why(body, cause):
    with pytest.raises(InputError, match=cause):
        Request.parse(body)


def test_a_long_context_does_not_allow_an_endless_answer():
    assert Request("a", 2048).new_tokens(1, 10**6) == 2048
    with pytest.raises(TooLarge, match="at most 2048"):
        Request("a", 2049).new_tokens(1, 10**6)


def test_a_request_saved_with_a_byte_order_mark_is_fine():
    assert Request.parse('{"prompt": "é"}\r\n'.encode("utf-8-sig")) == Request("é")
