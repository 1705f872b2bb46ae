"""The docs against themselves, and against the config."""

import re
from dataclasses import fields, is_dataclass
from pathlib import Path

from pipelines.config import Config

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md"), *REPOSITORY.glob("notebooks/*.ipynb")]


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
