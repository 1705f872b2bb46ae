"""Which of the user's files travel to the hosts."""

import pytest

from tpu_ray.cli.scripts.bundle import MAX_BYTES, bundle_program
from tpu_ray.core.errors import InputError
from tpu_ray.gang.local_code import LocalCode
from tpu_ray.runtime.script import Program


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_a_scripts_folder_travels_without_hidden_files_environments_or_results(tmp_path, monkeypatch):
    wanted = {"job/train.py": "from lib import model", "job/lib/model.py": "import torch_xla", "job/data/a b.csv": ""}
    left = ["job/.env", "job/.git/config", "job/env/pyvenv.cfg", "job/outputs/x", "job/mlflow.db", "other/x.py"]
    write(tmp_path, wanted | dict.fromkeys(left, ""))
    monkeypatch.chdir(tmp_path)
    bundle = bundle_program(Program("file", str(tmp_path / "job/train.py"), ()))
    assert {part.file.name: part.data.decode() for chunk in bundle.chunks for part in chunk} == wanted
    assert (bundle.program.target, bundle.imports) == ("job/train.py", {"lib", "torch_xla"})


def test_a_script_in_a_clone_is_not_taken_to_import_what_tpu_ray_does(tmp_path):
    write(tmp_path, {"train.py": "import jax, tpu_ray", "tpu_ray/frameworks/link.py": "import torch_xla"})
    assert bundle_program(Program("file", str(tmp_path / "train.py"), ())).imports == {"jax", "tpu_ray"}


def test_a_folder_past_the_limit_is_refused_naming_its_largest_file(tmp_path):
    write(tmp_path, {"train.py": ""})
    with (tmp_path / "weights.bin").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match=r"weights\.bin"):
        bundle_program(Program("file", str(tmp_path / "train.py"), ()))


def test_local_modules_are_sent_once_and_installed_or_compiled_ones_never(tmp_path, monkeypatch):
    write(tmp_path, {"shipped_a.py": "", "shipped_b/sub/deep.py": "", "native/__init__.py": "", "native/fast.so": ""})
    monkeypatch.syspath_prepend(tmp_path)
    code = LocalCode()
    first = [file.name for file in code.unsent()]
    assert "shipped_a.py" in first
    assert not [name for name in first if name.startswith(("native", "pytest", "tpu_ray/", "shipped_b"))]
    __import__("shipped_b.sub.deep")
    assert [file.name for file in code.unsent()] == ["shipped_b/sub/deep.py"]
    assert code.unsent() == []
