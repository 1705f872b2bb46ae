"""Which of the user's files travel to the hosts."""

import compileall
import subprocess
from types import SimpleNamespace

import pytest

from tpu_ray.cli.scripts.bundle import MAX_BYTES, bundle_program
from tpu_ray.core import transfer
from tpu_ray.core.errors import InputError
from tpu_ray.frameworks import imported_in
from tpu_ray.gang.local_code import LocalCode
from tpu_ray.runtime import context
from tpu_ray.runtime.main import write_code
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


def test_code_that_is_sent_again_keeps_its_bytecode_unless_it_has_changed(tmp_path, monkeypatch):
    def send(**texts):
        write(tmp_path / "driver", {f"{name}.py": text for name, text in texts.items()})
        [chunk] = transfer.split(transfer.files_below(tmp_path / "driver"))
        write_code(transfer.read(chunk))

    host = tmp_path / "host"
    monkeypatch.setattr(context, "this_runtime", lambda: SimpleNamespace(code_folder=host))
    send(same="A = 1", edited="A = 1")
    compileall.compile_dir(host, quiet=1)
    send(edited="A = 2")
    assert (host / "edited.py").read_text() == "A = 2"
    assert [path.name.partition(".")[0] for path in host.glob("__pycache__/*")] == ["same"]


@pytest.fixture
def repository(tmp_path, monkeypatch):
    root = tmp_path / "repository"
    files = {
        "examples/train.py": "import common",
        "common.py": "import torch_xla",
        "conf/a.yaml": "",
        "data/kept.py": "",
    }
    write(root, files | {".gitignore": "*.log\ndata/\n", "conf/.gitignore": "*.yaml\n!a.yaml", ".rayignore": "docs"})
    write(root, dict.fromkeys(["run.log", "conf/b.yaml", "docs/a.md", "examples/beside.log"], ""))
    (root / "shared").symlink_to(tmp_path)
    (root / "conf/key").symlink_to(__file__)
    subprocess.run("git init -q && git add -f data/kept.py docs", shell=True, cwd=root, check=True)
    monkeypatch.chdir(root)
    return root


def shipped(script, working_dir=None):
    bundle = bundle_program(Program("file", script, ()), working_dir)
    return bundle, {file.name for file in bundle.files}


PROJECT = {"examples/train.py", "common.py", "conf/a.yaml", "data/kept.py"}


@pytest.mark.parametrize(
    ("cwd", "script", "folder", "target"),
    [
        (".", "examples/train.py", ".", "examples/train.py"),
        ("examples", "train.py", "examples", "train.py"),
        ("conf", "../examples/train.py", "conf", "../examples/train.py"),
        ("/usr", "{}/examples/train.py", "examples", "train.py"),
    ],
)
def test_the_repository_travels_and_what_stays_is_named(repository, monkeypatch, cwd, script, folder, target):
    monkeypatch.chdir(cwd)
    bundle, names = shipped(script.format(repository))
    assert names == PROJECT | {"examples/beside.log"}
    assert (bundle.program.folder, bundle.program.target, "torch_xla" in bundle.imports) == (folder, target, True)
    assert "docs, run.log, conf/b.yaml (ignored)" in bundle.note
    assert "shared, conf/key (links)" in bundle.note


def test_beside_the_script_only_gits_rules_give_way_and_that_is_said(repository):
    write(repository, {"train.py": ""})
    bundle, names = shipped("train.py")
    assert ("run.log" in names, "docs/a.md" in names) == (True, False)
    assert "Git ignores run.log" in bundle.note


def test_another_frameworks_scripts_in_the_repository_do_not_count(repository):
    write(repository, {"jax/train.py": "import jax, torch", "torch/train.py": "import torch_xla"})
    assert shipped("jax/train.py")[0].imports == {"jax", "torch"}


def test_with_a_working_dir_the_ignore_files_hold_beside_the_script_too(repository):
    assert shipped("examples/train.py", repository)[1] == PROJECT
    with pytest.raises(InputError, match="not inside --working-dir"):
        shipped("examples/train.py", repository / "conf")


@pytest.mark.parametrize(
    ("large", "expected", "said"),
    [
        ("conf/weights.bin", PROJECT - {"conf/a.yaml"} | {"examples/beside.log"}, "conf/weights.bin (over the limit)"),
        ("examples/large.log", PROJECT, "and 2 more (ignored)"),
    ],
)
def test_a_repository_over_the_limit_still_runs(repository, large, expected, said):
    with (repository / large).open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    bundle, names = shipped("examples/train.py")
    assert (names, said in bundle.note) == (expected, True)


def test_a_home_folder_in_git_is_no_project(repository, monkeypatch):
    monkeypatch.setenv("HOME", str(repository))
    assert shipped("examples/train.py")[1] == {"examples/train.py", "examples/beside.log"}


@pytest.mark.parametrize(
    ("imports", "framework"),
    [
        ("transformers datasets", "torch_xla"),
        ("trl", "torch_xla"),
        ("lightning", "torch_xla"),
        ("accelerate", "torch_xla"),
        ("jax torch_xla", "torch_xla"),
        ("transformers flax", "jax"),
        ("torch jax", "jax"),
        ("os", "jax"),
    ],
)
def test_the_framework_follows_from_the_imports(imports, framework):
    assert imported_in(imports.split())[0] == framework
