"""Tracking URIs, checked without the network and without importing MLflow."""

import os
import re
from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tpu_ray.core.errors import InputError
from tpu_ray.core.redaction import MASK, remember, remember_uri
from tpu_ray.tracking.ray_job import records_folder

_SQLITE = re.compile(r"sqlite(?:\+pysqlite)?:///([^?]*)(\?.*)?")
_PASSWORD = re.compile(r"(://[^/:@]*:)(.+)(@)", re.S)
_QUERY_SECRET = re.compile(r"([?&][\w-]*(?:password|pwd|token|secret|odbc_connect)\w*=)[^&]+", re.I)
_DATABASES = ("postgresql", "mysql", "mssql")
_EXAMPLES = "Use http(s)://HOST:PORT, sqlite:///FILE, file:///FOLDER, databricks, or a PostgreSQL, MySQL or MSSQL URI."


def check_tracking_uri(uri: str | None) -> None:
    """Raises InputError for a URI that can never work. From here on its password is redacted."""
    resolve_tracking_uri(uri)


def resolve_tracking_uri(uri: str | None) -> str:
    """The checked URI that `uri` stands for, with a local path made absolute."""
    uri = (uri or os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(records_folder() / "mlflow.db")).strip()
    remember_credentials(uri)
    try:
        return _resolve(uri)
    except (ValueError, OSError) as error:
        # Without its scheme, a password can't be told from the rest.
        shown = hide_password(uri) if "://" in uri else uri.rpartition("@")[2]
        raise InputError(f"The MLflow tracking URI {shown!r} can't be used: {error}") from None


def remember_credentials(uri: str) -> None:
    remember_uri(uri)
    if match := _PASSWORD.search(uri):  # also one with a raw '/' or a space
        remember(match[2])
    for name in ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "DATABRICKS_TOKEN"):
        remember(os.environ.get(name, ""))


def hide_password(uri: str) -> str:
    return _QUERY_SECRET.sub(rf"\1{MASK}", _PASSWORD.sub(rf"\1{MASK}\3", uri))


def with_password(store: str) -> str:
    """The whole URI for one that `hide_password` has been through."""
    if MASK not in store:
        return resolve_tracking_uri(store)
    from_environment = os.environ.get("MLFLOW_TRACKING_URI", "").rstrip("/")
    if hide_password(from_environment) == store:
        return resolve_tracking_uri(from_environment)
    raise InputError(f"The password for {store} is not kept on disk. Give the whole URI with --tracking-uri.")


def is_http(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def is_databricks(uri: str) -> bool:
    return uri.partition(":")[0] == "databricks"


def _registry_scheme(tracking_uri: str) -> str:
    implied = "databricks-uc" if is_databricks(tracking_uri) else tracking_uri
    return (os.environ.get("MLFLOW_REGISTRY_URI") or implied).partition(":")[0]


def uses_unity_catalog(tracking_uri: str) -> bool:
    return _registry_scheme(tracking_uri) in ("databricks-uc", "uc")


def registry_copies_models(tracking_uri: str) -> bool:
    """Any other only notes where a model's files are."""
    return uses_unity_catalog(tracking_uri) or _registry_scheme(tracking_uri) == "databricks"


def without_login(uri: str) -> str:
    parts = urlsplit(uri)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def sqlite_file(uri: str) -> Path | None:
    match = _SQLITE.fullmatch(uri)
    return Path(unquote(match[1])) if match else None


def sqlite_uri(path: Path) -> str:
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")


def _resolve(uri: str) -> str:
    if not uri.isprintable():
        raise ValueError("it holds a control character.")
    if uri.startswith(("/", "./", "../", "~/")):
        return _resolve_folder(Path(uri))
    scheme = uri.partition(":")[0]
    if scheme in ("http", "https"):
        _check_http(uri)
        return uri.rstrip("/")
    if scheme.partition("+")[0] == "sqlite":
        return _resolve_sqlite(uri)
    if scheme == "file":
        if urlsplit(uri).netloc not in ("", "localhost"):
            raise ValueError("an absolute path takes three slashes, as in file:///data/mlruns.")
        return _resolve_folder(Path(unquote(urlsplit(uri).path)))
    if scheme.partition("+")[0] in _DATABASES:
        _check_database(uri)
    elif scheme.startswith("databricks"):
        if not re.fullmatch(r"databricks(://[^/ ]+/?)?", uri):
            raise ValueError("write it as databricks or databricks://PROFILE.")
    elif scheme not in entry_points(group="mlflow.tracking_store").names:
        raise ValueError(f"MLflow has no such kind of store. {_EXAMPLES}")
    return uri


def _check_http(uri: str) -> None:
    try:
        parts = urlsplit(uri)
        sound = parts.hostname and parts.port != 0 and not re.search(r"[\s?#]", uri) and "@" not in parts.path
    except ValueError:  # its message could quote a part of the password
        sound = False
    if not sound:
        raise ValueError("write it as http(s)://[USER:PASSWORD@]HOST[:PORT][/PATH], with the password percent-encoded.")


def _resolve_sqlite(uri: str) -> str:
    match = _SQLITE.fullmatch(uri)
    if not match or match[1] in ("", ":memory:"):
        raise ValueError("name a file, as in sqlite:///mlflow.db or sqlite:////data/mlflow.db.")
    path = Path(os.path.expanduser(unquote(match[1]))).resolve()
    if path.is_dir():
        raise ValueError(f"{path} is a folder, not a database file.")
    _check_writable(path.parent)
    if path.exists():
        with path.open("r+b") as file:
            if file.read(16) not in (b"", b"SQLite format 3\0"):
                raise ValueError(f"{path} is not a SQLite database.")
    return sqlite_uri(path) + (match[2] or "")


def _resolve_folder(path: Path) -> str:
    path = Path(os.path.expanduser(path)).resolve()
    if path.suffix in (".db", ".sqlite"):
        raise ValueError(f"write a SQLite file as {sqlite_uri(path)}.")
    _check_writable(path)
    return path.as_uri()


def _check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"{nearest} is not a folder that you can write to.")


def _check_database(uri: str) -> None:
    from sqlalchemy import exc, make_url  # slow, and only these URIs need it

    try:
        make_url(uri).get_dialect().import_dbapi()
    except ImportError as error:
        raise ValueError(f"its database driver is not installed ({error}).") from None
    except (exc.ArgumentError, ValueError):
        raise ValueError("write it as DIALECT[+DRIVER]://USER:PASSWORD@HOST[:PORT]/DATABASE.") from None
