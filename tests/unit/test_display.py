"""What a notebook shows."""

from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from IPython.core.formatters import DisplayFormatter

from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.core.messages import DeviceMemory, HostMemory
from tpu_ray.diagnosis.memory_report import MemoryReport, Readings
from tpu_ray.gang.gang import Gang
from tpu_ray.gang.spec import GangSpec
from tpu_ray.slices.inventory import WORKER_LABEL, LiveSlice, TpuNode
from tpu_ray.slices.shape import resolve_slice

MARKUP = '<script>alert("&amp;")</script></table><img src=x>'
ONE_SCREEN = 24


class Shown(HTMLParser):
    def __init__(self, value):
        super().__init__()
        formats = DisplayFormatter().format(value)[0]
        self.plain, self.tags, self.rows, self.text = formats["text/plain"], set(), [], ""
        self.feed(formats["text/html"])

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        self.text += data
        if self.rows:
            self.rows[-1].append(data)


def readings(hosts, used=lambda rank: 2**30):
    devices = [
        DeviceMemory(rank, f"tpu:{index}", used(rank), 2**32, None, False)
        for rank in range(hosts)
        for index in range(4)
    ]
    return Readings(MemoryReport(devices, [HostMemory(1, 2)] * hosts))


def gang_on(name, slice_name):
    shape = resolve_slice(name)
    nodes = [TpuNode("", "10.0.0.1", 0, {WORKER_LABEL: str(rank)}, {"TPU": 4}) for rank in range(shape.hosts)]
    slices, hosts = [LiveSlice(slice_name, shape, nodes)], SimpleNamespace(nodes=nodes)
    placed = {"slices": slices, "hosts": hosts, "num_hosts": len(nodes), "emulated": slices[0].emulated}
    return Gang(SimpleNamespace(spec=GangSpec(shape), holds_slice=True, dispatcher=None, **placed))


def test_users_text_stays_text():
    found = Diagnosis(Cause.USER_ERROR, MARKUP, MARKUP, [1], MARKUP)
    error = GangError(found, [found, Diagnosis(Cause.UNKNOWN, MARKUP, "")])
    for value, times in ((found, 3), (error, 4), (gang_on("v4-8", MARKUP), 1)):
        shown = Shown(value)
        assert not shown.tags & {"script", "img"}
        assert shown.text.count(MARKUP) == times


def test_memory_has_a_row_for_each_device_and_unknown_is_not_zero():
    rows = Shown(readings(2, lambda rank: None if rank else 2**30)).rows
    assert len(rows) == 1 + 8 + 1
    assert rows[1] == ["0", "tpu:0", "1.00 GiB", "unknown", "4.00 GiB", " 25%"]
    assert rows[-1] == ["all", "8 devices", "unknown", "unknown", "32.00 GiB"]


def test_a_thousand_hosts_fit_on_one_screen():
    memory = Shown(readings(1024, lambda rank: 2**30 * (1 + (rank == 777))))
    assert ["777", "4 devices", "8.00 GiB", "unknown", "16.00 GiB", " 50%"] in memory.rows
    gang = Shown(gang_on("v4-8192", "big"))
    assert "of 1024 hosts" in gang.text
    findings = [Diagnosis(Cause.USER_ERROR, f"no file {rank}", "Fix it.", [rank]) for rank in range(1024)]
    error = GangError(Diagnosis(Cause.HOST_LOST, "gone", "Wait.", list(range(0, 1024, 2)), "x" * 10**6), findings)
    assert len(Shown(error).text) < 25_000
    for shown in (memory, gang, Shown(error)):
        assert len(shown.rows) <= ONE_SCREEN
    for lines in (memory.plain.splitlines(), gang.plain.splitlines(), error._render_traceback_()):
        assert len(lines) <= ONE_SCREEN


@pytest.mark.parametrize("name", ["1_pod", "2_diagnosis", "3_train_and_serve"])
def test_notebooks_are_stored_without_output(name):
    notebook = nbformat.read(Path(__file__).parents[2] / f"notebooks/{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    assert not [cell.id for cell in notebook.cells if cell.get("outputs") or cell.get("execution_count")]
