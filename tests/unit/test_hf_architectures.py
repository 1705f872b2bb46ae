"""Our transformer against transformers, on each architecture and each thing that a config can say."""

import json
from dataclasses import replace

import numpy as np
import pytest

from pipelines.data.pretrained import Pretrained
from pipelines.serving.batching import PROMPT_BLOCK, Feed, Step
from pipelines.serving.loading import StoredModel
from pipelines.workloads.hf_architecture import stored_weights, transformer_config
from pipelines.workloads.hf_config import check_finetune
from tests.small_models import VOCAB_SIZE, chat_model_folder, load, write_model, write_tokenizer
from tpu_ray.core.errors import InputError

pytestmark = pytest.mark.slow

SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama 3": (
        "llama",
        {
            "head_dim": 16,
            "rope_parameters": {"rope_type": "llama3", **SCALED, "low_freq_factor": 2.0, "high_freq_factor": 8.0},
        },
    ),
    "mistral": ("mistral", {"sliding_window": 5, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "rms_norm_eps": 0.01}),
    "qwen3": ("qwen3", {"head_dim": 16, "attention_bias": True, "rope_parameters": {"rope_type": "yarn", **SCALED}}),
}
SETTINGS = {"seq_len": None, "learning_rate": None, "warmup_steps": None, "weight_decay": 0, "max_grad_norm": 1}


def their_logits(folder, tokens):
    import torch

    with torch.no_grad():
        return load(folder)[0](torch.tensor([tokens])).logits[0].numpy()


def training_logits(folder, tokens, positions):
    import jax
    from flax.traverse_util import unflatten_dict

    from pipelines.workloads.jax_transformer import Transformer, logits

    model = Pretrained.find(str(folder))
    config = replace(transformer_config(model), attention_block=len(tokens) // 2)
    stored = stored_weights(model, config).arrays
    params = unflatten_dict({path: array.whole().astype(np.float32) for path, array in stored.items()}, "/")

    def forward(params, *inputs):
        return logits(config, params, Transformer(config).apply({"params": params}, *inputs)[0])

    return np.asarray(jax.jit(forward)(params, np.array([tokens]), np.array([positions]))[0])


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_transformers_own_in_training_when_packed_and_token_by_token(tmp_path, name):
    import jax

    folder = write_model(tmp_path, MODELS[name][0], **MODELS[name][1])
    tokens = np.random.default_rng(0).integers(VOCAB_SIZE, size=PROMPT_BLOCK + 16).tolist()
    expected = their_logits(folder, tokens)
    packed = training_logits(folder, tokens[-10:] + tokens, [*range(10), *range(len(tokens))])
    np.testing.assert_allclose(packed[10:], expected, atol=1e-4, rtol=0)

    decoder, start = StoredModel.open(str(folder)).on_devices(jax.devices()[:1]), 0
    for end, length in (
        (PROMPT_BLOCK, 64),
        (PROMPT_BLOCK + 13, 128),
        (PROMPT_BLOCK + 14, 128),
        (PROMPT_BLOCK + 15, 128),
    ):
        _, found = decoder.logits(Step([Feed(0, start, [7]), Feed(2, start, tokens[start:end])], 3, length))
        np.testing.assert_allclose(found, expected[end - 1], atol=1e-4, rtol=0)
        start = end


def test_the_logits_of_smollm2_are_transformers_own():
    from transformers import AutoTokenizer

    folder = chat_model_folder()
    tokens = AutoTokenizer.from_pretrained(folder).encode(
        "The capital of France is Paris, and that of Spain is Madrid."
    )[:12]
    found, expected = training_logits(folder, tokens, range(len(tokens))), their_logits(folder, tokens)
    print("largest difference:", np.abs(found - expected).max())
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama 3", "qwen2", "qwen3"])
def test_a_config_that_transformers_4_wrote_says_the_same(tmp_path, name):
    from transformers import AutoConfig

    kind, changes = MODELS[name]
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 512}
    AutoConfig.for_model(kind, **changes, **sizes).save_pretrained(write_tokenizer(tmp_path))
    new, stored = transformer_config(Pretrained.find(str(tmp_path))), json.loads((tmp_path / "config.json").read_text())
    rope = stored.pop("rope_parameters")
    stored.pop("layer_types", None)
    stored |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert transformer_config(Pretrained.find(str(tmp_path))) == new


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "is a Gemma2ForCausalLM, .*=hf_causal_lm"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is a LlamaForSequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "is quantized"),
        ({"hidden_act": "gelu"}, "activation gelu.*=hf_causal_lm"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope.*=hf_causal_lm"),
        ({"partial_rotary_factor": 0.5}, "only a part of each head"),
        ({"num_attention_heads": 0}, "lacks a value, or has a wrong one"),
        ({"attention_bias": True}, "has no array model.layers.0.self_attn.q_proj.bias"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[48, 32\]"),
    ],
)
def test_anything_else_is_refused_by_name_on_the_driver(llama, tmp_path, changes, cause):
    (tmp_path / "model.safetensors").symlink_to(llama / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(json.loads((llama / "config.json").read_text()) | changes))
    check_finetune(str(llama), **SETTINGS)
    with pytest.raises(InputError, match=cause):
        check_finetune(str(tmp_path), **SETTINGS)
