import pytest

from tpu_ray import redaction


@pytest.fixture
def clean_surroundings(monkeypatch, tmp_path):
    """No secret that an earlier test gave is known, and MLflow's default store is in `tmp_path`."""
    monkeypatch.setattr(redaction, "_known", set())
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
