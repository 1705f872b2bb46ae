"""What is taken for a secret, and what is not."""

import pytest

from pipelines.config import Config
from tests.unit.test_docs import keys
from tpu_ray.core.redaction import inherited_secrets, is_credential_name, redact, remember_env, secrets_in_arguments


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("MLFLOW_TRACKING_URI", "http://mlflow.internal:5000", "http://mlflow.internal:5000"),
        ("MLFLOW_TRACKING_URI", "sqlite:////home/me/mlflow.db", "sqlite:////home/me/mlflow.db"),
        ("MLFLOW_TRACKING_URI", "postgresql://me:hunter22@db/runs", "postgresql://me:***@db/runs"),
        ("MLFLOW_TRACKING_URI", "databricks", "databricks"),
        ("MLFLOW_TRACKING_URI", "file:./mlruns", "file:./mlruns"),
        ("MLFLOW_TRACKING_URI", "/Users/me/mlruns", "/Users/me/mlruns"),
        ("DATABASE_URL", "me:hunter33@db/runs", "***"),
        ("DATABASE_URL", "host=db password=hunter44", "***"),
        ("MLFLOW_EXPERIMENT_NAME", "pretraining", "pretraining"),
        ("CACHE", "/mnt/disks/cache", "/mnt/disks/cache"),
        ("CONFIG_FILE", "small.yaml", "small.yaml"),
        ("FROM_FILE", "battery-staple", "***"),
        ("RAY_AUTH_MODE", "token", "token"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true", "true"),
        ("HF_TOKEN", "hf_a", "***"),
        ("WHATEVER", "correct-horse", "***"),
        ("WHATEVER", "/Zk3+9aQ/x8Lw2==", "***"),
        ("SLACK_WEBHOOK", "https://hooks.example/a/b", "***"),
        ("NOTIFY", "https://hooks.example/T1/abcDEF123abcDEF123abcDEF", "https://hooks.example/T1/***"),
        ("REPO", "https://ghp_abcdefghijklmnop@git.example/a", "https://***@git.example/a"),
    ],
)
def test_a_variable_given_for_the_job(name, value, shown):
    remember_env({name: value})
    assert redact(f"see {value} there") == f"see {shown} there"


def test_of_a_machines_own_variables_only_those_named_like_secrets_count():
    secret = {"WANDB_API_KEY": "one-111", "AWS_SECRET_ACCESS_KEY": "two-222", "GITHUB_PAT": "three-3"}
    plain = {
        "RAY_AUTH_TOKEN_PATH": "/a/b/token",
        "SSH_AUTH_SOCK": "/tmp/agent",
        "PWD": "/home/me",
        "LANG": "en_US.UTF-8",
    }
    found = inherited_secrets(secret | plain | {"PIP_INDEX_URL": "https://me:four-44@index/simple"})
    assert set(found) == {*secret.values(), "four-44"}


def test_a_scripts_arguments():
    secret = "--hf-token one-111 --api_key=two-222 +wandb.api_key=three-3 --db postgres://me:four-44@db/a"
    plain = (
        "--pad-token <|pad|> --label-key sentence --max-token 100000 --use-auth-token --output results token words.txt"
    )
    assert set(secrets_in_arguments(f"{plain} {secret}".split())) == {"one-111", "two-222", "three-3", "four-44"}


def test_no_key_of_the_pipeline_is_taken_for_a_secret():
    assert [key for key in keys(Config) if is_credential_name(key.rpartition(".")[2])] == []
