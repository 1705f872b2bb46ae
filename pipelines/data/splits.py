"""Which files of a data set's folder are for training, and which are held out, as the Hugging Face hub has it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

import yaml

from pipelines.data.decoding import read_text
from pipelines.data.formats import format_by_name
from pipelines.data.sources import SourceFile
from tpu_ray.core import InputError

_CARD = "README.md"
_SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation|heldout|holdout",
}
# What `save_to_disk` and the hub keep beside the data.
_BOOKKEEPING = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]{16}.*\.arrow")
_ABOUT = re.compile(r"(readme|licen[sc]e|copying|citation|changelog)(\.(md|txt|rst|cff))?", re.I)
_BESIDE_A_CARD = (".md", ".py", ".png", ".jpg", ".jpeg", ".svg", ".pdf")


@dataclass(frozen=True)
class Splits:
    """The files that a path names, by what is done with them."""

    train: list[SourceFile]
    held_out: list[SourceFile]
    left_out: list[SourceFile]
    has_train_split: bool = False


def find_splits(sources: list[SourceFile]) -> Splits:
    """A folder of books or of code is no data set, and all of it is for training."""
    root = root_of(sources)
    named = {source.location.removeprefix(root): source for source in sources}
    card = _card(named[_CARD]) if _CARD in named else {}
    data = {name: own for name, own in named.items() if not _is_about(name, has_card=bool(card))}
    by_split = _by_card(card, data) or _by_name(data)
    if by_split.get("train") == []:
        raise InputError(f"The folder has none of the files that its {_CARD} names for training. Name its files.")
    has_records = any(format_by_name(name) not in (None, "text") for name in data)
    has_splits = "train" in by_split and len(by_split) > 1
    is_named_by_split = has_splits and 2 * sum(map(len, by_split.values())) > len(data)
    if len(sources) == 1 or not data or not (card or has_records or is_named_by_split):
        return Splits(sources, [], [])
    held_out = by_split.get("validation") or by_split.get("test") or []
    marked = {source for files in by_split.values() for source in files}
    unmarked = [source for source in data.values() if source not in marked]
    if "train" in by_split:
        train = by_split["train"]
        # Among many other files, a word such as `training` in a name is no more than a word.
        if not card.get("configs") and (not has_splits or len(unmarked) > len(marked)):
            wanted = {*train, *unmarked}
            train = [source for source in data.values() if source in wanted]
    else:
        train, held_out = (unmarked, held_out) if unmarked else (list(data.values()), [])
    taken = {*train, *held_out}
    return Splits(train, held_out, [source for source in sources if source not in taken], "train" in by_split)


def root_of(sources: list[SourceFile]) -> str:
    """The folder that holds them all, with its final slash."""
    return "".join(os.path.commonprefix([re.findall("[^/]*/", source.location) for source in sources]))  # noqa: RUF071


def _is_about(name: str, *, has_card: bool) -> bool:
    last = name.rpartition("/")[2]
    return bool(_BOOKKEEPING.fullmatch(last) or _ABOUT.fullmatch(last) or (has_card and last.endswith(_BESIDE_A_CARD)))


def _split_in(name: str) -> str | None:
    """By the first word for a split that stands by itself in the path, as in data/train-00000-of-00002.parquet."""
    words = re.split(r"[-._/0-9 ()]+", name.lower())
    return next(
        (split for word in words for split, own in _SPLITS.items() if re.fullmatch(f"({own})(set)?", word)), None
    )


def _by_name(data: dict[str, SourceFile]) -> dict[str, list[SourceFile]]:
    by_split: dict[str, list[SourceFile]] = {}
    for name, source in data.items():
        if format_by_name(name) and not name.endswith(_BESIDE_A_CARD) and (split := _split_in(name)):
            by_split.setdefault(split, []).append(source)
    return by_split


def _card(readme: SourceFile) -> dict[str, Any]:
    """The YAML at the top of a data set's README."""
    try:
        top = re.match(r"---\n(.*?)\n---", "".join(read_text(readme.location)), re.S)
        card = top and yaml.safe_load(top[1])
    except (InputError, yaml.YAMLError):
        return {}
    return card if isinstance(card, dict) and {"configs", "dataset_info", "task_categories"} & card.keys() else {}


def _by_card(card: dict[str, Any], data: dict[str, SourceFile]) -> dict[str, list[SourceFile]]:
    """Of the default config."""
    try:
        configs = [own for own in card.get("configs") or [] if own.get("data_files") or own.get("data_dir")]
        if not configs:
            return {}
        config = _one(configs, lambda own: own.get("default") or own["config_name"] == "default", "config_name")
        folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
        entries = _listed(config.get("data_files") or "*")
        if isinstance(entries[0], str):
            found = _matching(data, folder, entries)
            return {"train": [own for name, own in found.items() if not _split_in(name)]} | _by_name(found)
        by_split = {}
        for split in _SPLITS:
            alike = [entry for entry in entries if _split_in(entry["split"]) == split]
            if split == "train":  # It may have a name of its own, such as sft.
                alike = alike or [entry for entry in entries if not _split_in(entry["split"])] or entries
            if alike := [entry for entry in alike if split == "train" or len(entries) > 1]:
                entry = _one(alike, lambda own: own["split"] in _SPLITS, "split")
                by_split[split] = list(_matching(data, folder, _listed(entry["path"])).values())
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"The configs in the data set's {_CARD} can't be read ({error!r}). Name its files.") from None
    return by_split


def _one(entries: list[Any], is_default: Callable[[Any], Any], key: str) -> Any:
    if len(entries) > 1 and not any(map(is_default, entries)):
        raise InputError(
            f"The data set's {_CARD} has several parts, and no default: {', '.join(str(own[key]) for own in entries)}. "
            "Point data.path, and data.eval_path, at the files of one."
        )
    return next(filter(is_default, entries), entries[0])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _matching(data: dict[str, SourceFile], folder: str, patterns: list[str]) -> dict[str, SourceFile]:
    whole = [folder + pattern.removeprefix("./").replace("**/", "*") for pattern in patterns]
    return {name: source for name, source in data.items() if any(fnmatch(name, own) for own in whole)}
