"""The docs against themselves, and against the config."""

import re
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

from pipelines.config import Config
from tpu_ray import TrainConfig

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md"), *REPOSITORY.glob("notebooks/*.ipynb")]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def keys(section, prefix=""):
    for field in fields(section):
        name = prefix + field.name
        yield from keys(field.type, f"{name}.") if is_dataclass(field.type) else [name]


def test_every_relative_link_resolves():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    assert len(links) > len(PAGES)
    assert [f"{page.name}: {link}" for page, link in links if not resolves(page, link)] == []


def test_the_table_of_keys_has_every_key_and_no_other():
    table = prose(REPOSITORY / "docs/pipeline.md").partition("## Keys")[2].partition("\n## ")[0]
    first_column = " ".join(re.findall(r"^\| (.+?) \|", table, re.M))
    listed = {name.removesuffix(".NAME") for name in re.findall(r"`(.+?)`", first_column)}
    assert listed - {"pipeline", "hydra.run.dir"} == set(keys(Config))


def test_the_table_of_train_config_has_every_field_with_its_default():
    table = prose(REPOSITORY / "docs/training.md").partition("## `TrainConfig`")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.+?) \| (.+?) \|", table, re.M)
    listed = {name: defaults for names, defaults in rows for name in re.findall(r"`(.+?)`", names)}
    assert set(listed) == {field.name for field in fields(TrainConfig)}
    for field in fields(TrainConfig):
        shown = {MISSING: "required", (): "none"}.get(field.default, str(field.default))
        assert shown in re.findall(r"\w+", listed[field.name]), field.name


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"\w+/[\w/]+\.py", (REPOSITORY / "docs/architecture.md").read_text())
    assert len(named) > 15
    assert [name for name in named if not any((REPOSITORY / root / name).exists() for root in ("", "tpu_ray"))] == []
