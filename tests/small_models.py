"""Small random Hugging Face models, chats for them, and what transformers makes of both."""

import json
from functools import cache
from pathlib import Path

import numpy as np

from tests.fetch_models import CHAT_MODEL

CHAT_ML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCAB_SIZE = 384
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": 1,
}
_WORDS = ["the", "work", "license", "any", "you", "may", "copy", "é", "東京", "of", "and", "42"]


def chat_model_folder():
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache(CHAT_MODEL, "model.safetensors")
    assert weights, "First run: python -m tests.fetch_models"
    return Path(weights).parent


@cache
def _tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(Path(__file__).parents[1] / "LICENSE")], trainer)
    return tokenizer


def write_tokenizer(folder, template=CHAT_ML):
    """With files that stand for a model, so that `Pretrained` takes the folder."""
    folder.mkdir(exist_ok=True)
    _tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").touch()
    return folder


def write_model(folder, kind="llama", **changes):
    """Its scales and biases are random too, so that a mix-up among them shows."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SIZES | changes))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(torch.randn_like(weight) * 0.2 + ("norm" in name or ("ln_" in name and "weight" in name)))
    model.save_pretrained(write_tokenizer(folder))
    return folder


def chats(count, seed=0):
    rng = np.random.default_rng(seed)

    def turn(role):
        return {"role": role, "content": " ".join(rng.choice(_WORDS, rng.integers(1, 4)))}

    return [{"messages": [turn(role) for role in ("user", "assistant") * (1 + index % 2)]} for index in range(count)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def tokens_and_labels(tokenizer, record):
    """By transformers' tokenizer and template. A label of -100 is not counted."""
    if "prompt" in record:
        prompt, answer = (tokenizer.encode(record[part], add_special_tokens=False) for part in ("prompt", "completion"))
        answer.append(tokenizer.eos_token_id)
        return prompt + answer, [-100] * len(prompt) + answer

    def encoded(messages, **options):
        return tokenizer.encode(
            tokenizer.apply_chat_template(messages, tokenize=False, **options), add_special_tokens=False
        )

    messages = record["messages"]
    tokens = encoded(messages)
    labels = [-100] * len(tokens)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start, end = len(encoded(messages[:index], add_generation_prompt=True)), len(encoded(messages[: index + 1]))
            labels[start:end] = tokens[start:end]
    return tokens, labels


def load(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(folder)


def transformers_loss(model, tokenizer, records):
    """The mean over all counted tokens, with each record in a forward pass of its own."""
    import torch

    total = count = 0
    with torch.no_grad():
        for record in records:
            tokens, labels = (torch.tensor([own]) for own in tokens_and_labels(tokenizer, record))
            counted = int((labels[:, 1:] >= 0).sum())
            total, count = total + model(input_ids=tokens, labels=labels).loss.item() * counted, count + counted
    return total / count


def transformers_answer(model, tokenizer, messages, most):
    """The greedy text, the prompt's length, and the number of new tokens."""
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    prompt = inputs["input_ids"]
    new = model.generate(prompt, attention_mask=inputs["attention_mask"], max_new_tokens=most, do_sample=False)
    new = new[0, prompt.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True), prompt.shape[1], len(new)
