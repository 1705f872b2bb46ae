"""Tests here use emulated pods. Most share a few, and leave it as they found it."""

from pathlib import Path

import pytest

import tpu_ray
from tests.pod.commands import User
from tests.pod.pods import pod_in_background


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="package")
def v4_32():
    """The address of a cluster with one v4-32."""
    with pod_in_background("v4-32") as address:
        yield address


@pytest.fixture(scope="package")
def two_v4_16():
    """The address of a cluster with two v4-16 slices. Each host has a secret of its own in its environment."""
    with pod_in_background("v4-16", 2, {rank: {"WANDB_API_KEY": f"hush{rank}hush"} for rank in range(4)}) as address:
        yield address


@pytest.fixture(scope="package")
def v4_8():
    with pod_in_background("v4-8") as address:
        yield address


@pytest.fixture(scope="package")
def new_user(tmp_path_factory):
    """Makes users who share a corpus cache and an MLflow store, since both are slow to create."""
    shared, users = tmp_path_factory.mktemp("shared"), []

    def make():
        users.append(User(tmp_path_factory.mktemp("user"), f"sqlite:///{shared}/mlflow.db", shared / "cache"))
        return users[-1]

    yield make
    for user in users:
        user.end_commands()


@pytest.fixture
def user(new_user):
    user = new_user()
    yield user
    user.end_commands()


@pytest.fixture
def gang(shared_gang):
    """The module's own `shared_gang`, mended after a test that stopped its runtimes."""
    yield shared_gang
    try:
        shared_gang.run(int)
    except tpu_ray.GangError:
        shared_gang.restart()
