import pytest

from tpu_ray.core import redaction


@pytest.fixture(autouse=True)
def _no_known_secrets(monkeypatch):
    """One that an earlier test gave would be masked in any text, and could hide a leak or spoil a message."""
    monkeypatch.setattr(redaction, "_known", set())


@pytest.fixture
def clean_surroundings(monkeypatch, tmp_path):
    """MLflow's default store is in `tmp_path`."""
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
