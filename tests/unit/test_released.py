"""What programs were written against, and the models that were stored, still work. See tests/released/make.py."""

import json
from pathlib import Path

import pytest

from tests.released.make import PROMPTS
from tests.released.surface import public_surface

pytestmark = pytest.mark.slow

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("released/*/expected.json"))


def test_nothing_that_was_public_has_gone_or_changed():
    released = {line for release in RELEASES for line in (release / "surface.txt").read_text().splitlines()}
    assert "tpu-ray exec --max-restarts" in released
    assert sorted(released - public_surface()) == []


@pytest.mark.parametrize("workload", ["jax_lm", "torch_lm"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_stored_model_predicts_as_it_did(release, workload):
    import mlflow.pyfunc

    model = mlflow.pyfunc.load_model(str(release / workload / "model"))
    expected = json.loads((release / "expected.json").read_text())[workload]["texts"]
    assert model.predict(PROMPTS, {"max_new_tokens": 8}) == expected
