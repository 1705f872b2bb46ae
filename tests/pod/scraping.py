"""Reads tpu_ray's metrics as Prometheus would."""

import time
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families

from tests.speed import NO_METRICS
from tests.waiting import wait_until
from tpu_ray.cluster.local.registry import token_file


@contextmanager
def exporting_often():
    """For a pod that starts inside the block."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_metrics_report_interval_ms", "2000")
        for name in NO_METRICS:
            patch.delenv(name)
        yield


def scrape(job_id):
    """One job's samples from every node's Prometheus endpoint, by the name after our prefix."""
    found = {}
    login = {"Authorization": f"Bearer {token_file(ray.get_runtime_context().gcs_address).read_text()}"}
    for node in ray.nodes():
        url = f"http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}/metrics"
        with build_opener(ProxyHandler({})).open(Request(url, headers=login), timeout=30) as answer:
            lines = [line for line in answer.read().decode().splitlines() if line.startswith("ray_tpu_ray_")]
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                if sample.labels["job_id"] == job_id:
                    found.setdefault(sample.name.removeprefix("ray_tpu_ray_"), []).append(sample)
    return found


def scrape_when(job_id, *present, **values):
    found = {}

    def matches():
        time.sleep(0.3)
        found.clear()
        found.update(scrape(job_id))
        same = all([sample.value for sample in found.get(name, [])] == [value] for name, value in values.items())
        return same and all(name in found for name in present)

    wait_until(matches, 30, what=found)
    return found
