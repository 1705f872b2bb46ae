"""An export of a known form must be whole."""

import json
import os

import numpy as np
import pytest

from pipelines.serving.stored import mlflow_model_problem
from tpu_ray.training.export_checks import find_export_problem

pytestmark = pytest.mark.slow


@pytest.fixture
def model():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=8, n_embd=8, n_layer=1, n_head=2))


def test_a_hugging_face_model_needs_all_of_its_weights(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size=3000)
    assert find_export_problem(tmp_path) is None
    first, *others = sorted(tmp_path.glob("*.safetensors"))
    os.truncate(first, first.stat().st_size - 1)
    assert "bytes, not" in find_export_problem(tmp_path)
    first.unlink()
    assert f"lists {first.name}, which is missing" in find_export_problem(tmp_path)
    for path in (*others, *tmp_path.glob("*.index.json")):
        path.unlink()
    assert "but no weights" in find_export_problem(tmp_path)


def test_weights_under_other_names_would_load_as_random_ones(model, tmp_path):
    unmerged = {name.replace("c_attn", "c_attn.base_layer"): own for name, own in model.state_dict().items()}
    model.save_pretrained(tmp_path, state_dict=unmerged)
    assert "lacks 2 of the weights of GPT2LMHeadModel" in find_export_problem(tmp_path)


@pytest.mark.parametrize("name", ["w.npz", "w.npy", "w.pt", "w.safetensors"])
def test_a_file_of_arrays_that_was_cut_short_is_found(tmp_path, name):
    import torch
    from safetensors.torch import save_file

    path = tmp_path / name
    if path.suffix in (".npz", ".npy"):
        (np.savez if path.suffix == ".npz" else np.save)(path, np.ones(99))
    else:
        (torch.save if path.suffix == ".pt" else save_file)({"w": torch.ones(99)}, path)
    (tmp_path / "notes.txt").write_text("mine")
    assert find_export_problem(tmp_path) is None
    for length in (path.stat().st_size - 30, 0):
        os.truncate(path, length)
        assert find_export_problem(tmp_path).startswith(name)


def test_files_of_other_forms_pass_unless_all_are_empty(tmp_path):
    (tmp_path / "model.msgpack").touch()
    assert find_export_problem(tmp_path) == "every file is empty"
    (tmp_path / "model.msgpack").write_bytes(b"mine")
    (tmp_path / "table.bin").write_bytes(b"raw")
    (tmp_path / "config.json").write_text(json.dumps(["not transformers'"]))
    (tmp_path / "tokenizer_config.json").write_text("{}")
    np.save(tmp_path / "objects.npy", np.array([{}]))
    assert find_export_problem(tmp_path) is None


def test_an_mlflow_model_needs_the_files_that_it_names(tmp_path):
    import mlflow.pyfunc

    mlflow.pyfunc.save_model(tmp_path / "own", python_model=lambda model_input: model_input, pip_requirements=[])
    assert mlflow_model_problem(tmp_path / "own") is None
    (tmp_path / "own/python_model.pkl").unlink()
    assert "python_model.pkl, which is missing" in mlflow_model_problem(tmp_path / "own")
    (tmp_path / "own/MLmodel").write_text("flavors: [")
    assert "can't be read" in mlflow_model_problem(tmp_path / "own")
