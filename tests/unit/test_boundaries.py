"""What the project promises about itself."""

import ast
import re
from pathlib import Path

import tpu_ray
from pipelines.config import Config
from pipelines.validation import _keys
from tpu_ray.cluster import ray_internals

REPOSITORY = Path(__file__).parents[2]


def test_rays_private_api_is_used_in_one_module():
    sources = [path for package in ("tpu_ray", "pipelines") for path in (REPOSITORY / package).rglob("*.py")]
    users = [path.name for path in sources if re.search(r"^\s*(from|import) ray\.(_|core)", path.read_text(), re.M)]
    assert users == ["ray_internals.py"]


def test_ray_still_has_every_private_name_that_we_use():
    source = Path(ray_internals.__file__).read_text()
    used = set(
        re.findall(
            r"(?<![\w.])(?:ray_constants|services|state|utils|worker|Config|autoscaler_pb2|usage_constants)(?:\.\w+)+",
            source,
        )
    )
    assert len(used) > 8
    for dotted in used:
        found = ray_internals
        for name in dotted.split("."):
            found = getattr(found, name)


def test_the_application_needs_only_a_handful_of_the_librarys_modules():
    sources = "".join(path.read_text() for path in (REPOSITORY / "pipelines").rglob("*.py"))
    used = set(re.findall(r"^\s*(?:from|import) tpu_ray\.([\w.]+)", sources, re.M))
    assert used == {"app", "core", "core.files", "core.transfer", "diagnosis.storage", "frameworks.stored"}


def test_the_library_names_no_key_of_the_pipeline():
    """Except within a whole command for the user to type."""
    keys = [re.escape(key) + r"\b" for key in _keys(Config) if "." in key]
    named = re.compile(rf"(?<![\w.-])({'|'.join(keys)}|(cluster|pipeline|workload|slice)=\w|stall_timeout_s)")
    assert named.search("lower `train.batch_size`")
    found = [
        f"{path.name}: {node.value}"
        for path in (REPOSITORY / "tpu_ray").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and named.search(node.value)
        if "python -m pipelines.run" not in path.read_text().splitlines()[node.lineno - 1]
    ]
    assert found == []


def test_every_class_says_what_it_is_for():
    sources = [path for package in ("tpu_ray", "pipelines") for path in (REPOSITORY / package).rglob("*.py")]
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]
    assert [node.name for node in nodes if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)] == []


def test_every_public_name_loads():
    assert all(getattr(tpu_ray, name).__name__ == name for name in tpu_ray.__all__)


def test_the_constraints_hold_only_pins():
    assert all(
        re.fullmatch(r"[\w.-]+==[\w.+!]+", line) for line in (REPOSITORY / "constraints.txt").read_text().splitlines()
    )
