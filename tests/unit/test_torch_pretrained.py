"""A Hugging Face model's files, on the driver and on their way to the hosts."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from pipelines.data.pretrained import Pretrained
from pipelines.data.pretrained_tokenizer import PretrainedTokenizer
from pipelines.workloads.hf_config import check_arguments
from tpu_ray.core.errors import InputError
from tpu_ray.core.transfer import folder_on_this_host


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "<end>": 2}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"eos_token_id": [2, 1]}))
    (folder / "model.safetensors").write_bytes(b"weights")
    (folder / "optimizer.pt").write_bytes(b"not needed")
    return folder


def test_the_tokenizer_keeps_whole_texts_and_finds_the_end_token(folder):
    tokenizer = PretrainedTokenizer(Pretrained.find(str(folder)))
    assert (tokenizer.encode("b a b b").tolist(), tokenizer.vocab_size, tokenizer.end_of_document) == (
        [1, 0, 1, 1],
        3,
        2,
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "b"}}))
    assert PretrainedTokenizer(Pretrained.find(str(folder))).end_of_document == 1


@pytest.mark.slow
def test_tokenizing_imports_no_framework(folder):
    script = (
        "import sys; from pipelines.preparation import Pretrained, PretrainedTokenizer; import huggingface_hub;"
        "PretrainedTokenizer(Pretrained.find(sys.argv[1])).encode('a');"
        "print({'torch', 'torch_xla', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, r"no \*.safetensors"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", "{}", "can't be read"),
        ("config.json", "{", "can't be read"),
        ("config.json", "{}", "no token that ends a text"),
    ],
)
def test_a_broken_folder_is_refused(folder, file, content, message):
    (folder / file).unlink() if content is None else (folder / file).write_text(content)
    with pytest.raises(InputError, match=message):
        PretrainedTokenizer(Pretrained.find(str(folder)))


def test_a_missing_folder_is_not_taken_for_a_name(tmp_path):
    with pytest.raises(InputError, match="no such folder"):
        Pretrained.find(str(tmp_path / "none"))


def test_files_are_shipped_once_and_again_after_a_change(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def deliver():
        shipped = []
        copy = Pretrained.find(str(folder)).deliver(
            lambda call, *args: [call(*args)], lambda *done: shipped.append(done)
        )
        return {path.name: path.read_bytes() for path in Path(folder_on_this_host(copy)).iterdir()}, len(shipped)

    files, chunks = deliver()
    assert (sorted(files), chunks) == (["config.json", "model.safetensors", "tokenizer.json"], 1)
    assert deliver() == (files, 0)
    (folder / "model.safetensors").write_bytes(b"other weights")
    assert deliver()[0]["model.safetensors"] == b"other weights"
    (folder / "merges.txt").touch()
    assert deliver()[0]["merges.txt"] == b""


@pytest.mark.parametrize(("name", "value"), [("seq_len", 1.5), ("learning_rate", 0), ("weight_decay", -1)])
def test_bad_settings_are_refused(name, value):
    settings = {"seq_len": 8, "learning_rate": 1e-4, "warmup_steps": 0, "weight_decay": 0, "max_grad_norm": 1}
    check_arguments("any", **settings)
    with pytest.raises(InputError, match=f"workload.{name} must be"):
        check_arguments("any", **settings | {name: value})
