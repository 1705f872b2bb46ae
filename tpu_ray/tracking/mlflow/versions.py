"""Finds a model's versions in ways that every registry allows. Only child processes import this."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.store.entities import PagedList

from tpu_ray.tracking.mlflow.uri import uses_unity_catalog

DIGEST_TAG = "tpu_ray.state_digest"
LOCATION_TAG = "tpu_ray.location"

_Found = TypeVar("_Found")


def all_pages(search: Callable[..., PagedList[_Found]]) -> Iterator[_Found]:
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page


def ready_versions(client: MlflowClient, name: str) -> list[ModelVersion]:
    """In no order, and perhaps without tags. Unity Catalog searches only by name, and lists unfinished uploads too."""
    found = all_pages(partial(client.search_model_versions, f"name = {name!r}"))
    return [version for version in found if version.status == "READY"]


def version_tag(client: MlflowClient, key: str) -> str:
    """Unity Catalog takes no dot in a tag's key."""
    return key.replace(".", "_") if uses_unity_catalog(client.tracking_uri) else key
