"""A pip requirements file, made fit for machines that have none of this one's files."""

import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tpu_ray.core.errors import InputError
from tpu_ray.core.redaction import redact, remember_env, remember_uri
from tpu_ray.core.text import size, unicode_encoding

_MAX_WHEEL_BYTES = 256 * 2**20
_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(.+)")
_INDEX_OPTION = re.compile(
    r"(?:-i|--index-url|--extra-index-url|-f|--find-links)[\s=]*https?://\S+|--no-index|--(?:only|no)-binary[\s=]+\S+"
    r"|--trusted-host[\s=]+\S+|--pre(?!\S)"
)
_EDITABLE = re.compile(r"(?:-e|--editable)[\s=]*(?:file://)?(.+?)(?:\[.*\])?")
_REMOTE = re.compile(r"(?:\w+\+)?(?:https?|ssh|git)://")


@dataclass
class Requirements:
    """What the hosts are to install, gathered from requirements files."""

    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    wheels: dict[str, bytes] = field(default_factory=dict)

    def add_wheel(self, name: str, content: bytes, extras: str = "") -> None:
        self.wheels[name] = content
        self.requirements.append(f"./wheels/{name}{extras}")

    def read(self, path: Path, constraining: bool = False, within: tuple[Path, ...] = ()) -> None:
        if path.resolve() in within:
            raise InputError(f"{path} includes itself.")
        for line in _lines(path):
            remember_uri(line)
            if include := _INCLUDE.fullmatch(line):
                nested = path.parent / include[2].strip("'\"")
                self.read(nested, constraining or "-c" in include[1], (*within, path.resolve()))
            elif not _INDEX_OPTION.sub("", line).strip():
                self.options += _INDEX_OPTION.findall(line)
            elif line.endswith(".whl") and "://" not in line:
                wheel = path.parent / Path(line).expanduser()
                self.add_wheel(wheel.name, _content(wheel, _MAX_WHEEL_BYTES))
            elif _name_in(line, path) != "tpu-ray":  # `pip freeze` lists it, and the hosts get this very one.
                (self.constraints if constraining else self.requirements).append(line)


def _content(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as stream:
            content = stream.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    if len(content) > max_bytes:
        raise InputError(f"{path} is over {size(max_bytes)}, which is too much to copy to the hosts.")
    return content


def _lines(path: Path) -> list[str]:
    content = _content(path, 16 * 2**20)
    text = "\n".join(content.decode(unicode_encoding(content), "replace").splitlines())
    text = re.sub(r"(?:^|\s)#.*", "", text, flags=re.MULTILINE).replace("\\\n", " ")
    text = re.sub(r"\$\{([A-Z0-9_]+)\}", _expanded, text)
    return [line.strip() for line in text.split("\n") if line.strip()]


def _expanded(variable: re.Match[str]) -> str:
    """As with pip, one that is unset or empty stays as it is written."""
    value = os.environ.get(variable[1], "")
    remember_env({variable[1]: value})
    return value or variable[0]


def _is_this_project(folder: Path) -> bool:
    """The folder's name has to do where the file was frozen on another machine."""
    try:
        name = tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]["name"]
    except (OSError, ValueError, KeyError):
        name = folder.name
    return canonicalize_name(name) == "tpu-ray"


def _name_in(line: str, path: Path) -> str:
    """Empty for a bare URL."""
    if _REMOTE.match(line):
        return ""
    if re.match(r"-e \S+#egg=tpu[-_]ray$", line):
        return "tpu-ray"
    if (editable := _EDITABLE.fullmatch(line)) and _is_this_project(Path(editable[1].strip("'\""))):
        return "tpu-ray"
    try:
        requirement = Requirement(re.sub(r"\s--hash[\s=]\S+", "", line).strip())
        name = canonicalize_name(requirement.name)
        if name == "tpu-ray" or not requirement.url or _REMOTE.match(requirement.url):
            return name
    except InvalidRequirement:
        pass
    raise InputError(
        f"{path}: the hosts can't install {redact(line)!r}. Give a name, a URL or a wheel's path. "
        "Your own Python modules need no installing: they travel with each job."
    )
