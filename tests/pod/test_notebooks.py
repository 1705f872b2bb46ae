"""The notebooks, in a real kernel."""

import ast
import os
import re
from contextlib import contextmanager

import nbformat
import psutil
import pytest
from nbclient import NotebookClient
from nbclient.util import run_sync

from tests.pod.commands import REPOSITORY
from tests.pod.pods import is_running
from tests.waiting import wait_until

CELL_TIMEOUT_S = 300


class Notebook:
    def __init__(self, client):
        self._client = client
        self._cells = client.nb.cells
        self._pending = [cell for cell in self._cells if cell.cell_type == "code"]

    def run_until(self, cell_id=None):
        """Runs the cells before that one, or else all that are left."""
        while self._pending and self._pending[0].id != cell_id:
            self._execute(self._pending.pop(0))

    def type(self, source, *, raises=False):
        """Runs a cell of the test's own, and gives its text."""
        self._cells.append(cell := nbformat.v4.new_code_cell(source, metadata={"tags": ["raises-exception"] * raises}))
        self._execute(cell)
        assert any(output.output_type == "error" for output in cell.outputs) == raises, self.text(cell.id)
        return self.text(cell.id)

    def interrupt(self, source, when):
        """As Jupyter's stop button does. Gives the cell's traceback."""
        request = self._client.kc.execute(source, stop_on_error=False)
        wait_until(when)
        run_sync(self._client.km.interrupt_kernel)()
        while True:
            reply = run_sync(self._client.kc.get_shell_msg)(timeout=CELL_TIMEOUT_S)
            if reply["parent_header"]["msg_id"] == request:
                assert reply["content"]["ename"] == "KeyboardInterrupt"
                return "\n".join(reply["content"]["traceback"])

    def processes(self):
        return psutil.Process(self._client.km.provisioner.pid).children(recursive=True)

    def text(self, cell_id):
        parts = [
            output.get("text") or output.get("data", {}).get("text/plain") or "\n".join(output.get("traceback", []))
            for output in self._outputs(cell_id)
        ]
        return "\n".join(parts)

    def shown(self, cell_id, kind="text/html"):
        [found] = [output.data[kind] for output in self._outputs(cell_id) if kind in output.get("data", {})]
        return found

    def _outputs(self, cell_id):
        return next(cell.outputs for cell in self._cells if cell.id == cell_id)

    def _execute(self, cell):
        self._client.execute_cell(cell, self._cells.index(cell))


@contextmanager
def opened(name, user, settings):
    """With smaller settings after the notebook's own. What it showed is kept in the user's folder."""
    document = nbformat.read(REPOSITORY / "notebooks" / name, as_version=4)
    next(cell for cell in document.cells if cell.id == "settings").source += f"\n{settings}"
    client = NotebookClient(document, timeout=CELL_TIMEOUT_S, startup_timeout=CELL_TIMEOUT_S)
    # Without what a test's own connection to a pod has set.
    env = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_ADDRESS", "RAY_AUTH"))}
    try:
        with client.setup_kernel(cwd=user.folder, env=env | user.env | {"IPYTHONDIR": str(user.folder / "ipython")}):
            yield Notebook(client)
    finally:
        nbformat.write(document, user.folder / name)


@pytest.fixture(scope="class")
def first(new_user):
    user = new_user()
    with opened("1_pod.ipynb", user, "SLICE = 'v4-16'") as notebook:
        notebook.run_until("close")
        notebook.folder = user.folder
        yield notebook


class TestAPodFromANotebook:
    def test_what_it_shows(self, first):
        assert "http://127.0.0.1:" in first.shown("pod")
        assert "v4-16 (emulated): 2 hosts, 8 devices, jax, running" in first.shown("reserve")
        assert first.shown("reserve").count("emulated-v4-16-0") == 2
        assert "[hosts 0-1] 4 of 8 devices are here" in first.text("run")
        assert first.shown("run", "text/plain") == "[1, 1]"
        assert first.shown("spawn", "text/plain") == "[1.0, 1.0]"
        assert first.shown("memory").count(">4.00 MiB<") == 2 * 8

    def test_interrupting_the_wait_for_a_submitted_call_leaves_the_gang_usable(self, first):
        waiting = first.folder / "waiting"
        first.type(f"import os, time\ndef hold():\n    while not os.path.exists('{first.folder}/go'): time.sleep(0.05)")
        first.interrupt(f"pending = gang.submit(hold); open('{waiting}', 'w'); pending.result()", waiting.exists)
        (first.folder / "go").touch()
        assert first.type("pending.result(), weights.mean()") == "([None, None], [1.0, 1.0])"

    def test_interrupting_a_call_says_to_restart(self, first):
        running = first.folder / "running"
        shown = first.interrupt(f"gang.run(lambda: (open('{running}', 'w'), sum(range(10**15))))", running.exists)
        assert "gang.restart()" in shown.strip().splitlines()[-1]
        assert "threading.py" not in shown
        assert "a call was interrupted. Call restart()" in first.type("gang")
        assert "gang.restart()" in first.type("gang.run(int)", raises=True)
        assert first.type("gang.restart(); gang.run(sum_of_ranks)").endswith("[1, 1]")

    def test_cells_that_are_run_twice_say_what_to_close(self, first):
        assert "pod.close()" in first.type("tpu_ray.emulate(SLICE)", raises=True)
        assert "gang.close() releases it" in first.type(
            "tpu_ray.reserve(SLICE, timeouts={'slice_busy_s': 4})", raises=True
        )

    def test_closing_the_pod_closes_its_gang_and_leaves_nothing(self, first):
        processes = first.processes()
        assert any(process.name() == "raylet" for process in processes)
        assert first.type("pod.close(); gang, pod") == "(<Gang on v4-16: released>, <Emulated v4-16, closed>)"
        wait_until(lambda: not any(is_running(process.pid) for process in processes))
        first.run_until()


def test_breaking_it_and_reading_the_diagnosis(user):
    with opened("2_diagnosis.ipynb", user, "SLICE = 'v4-16'") as notebook:
        notebook.run_until()
    raised = notebook.text("exception")
    assert raised.startswith("In a cell, line 5: gang.run(divide)\nGangError: user_error on host 1: divide raised")
    assert "return 1 / (tpu_ray.current_host().rank - 1)" in raised
    for cell_id, cause in (("stall", "host_stalled"), ("crash", "host_crashed"), ("loss", "host_lost")):
        assert f"Error: {cause}" in notebook.shown(cell_id)
        assert re.search(r">Hosts</th><td[^>]*>1</td>", notebook.shown(cell_id))
    assert "Call restart()" in notebook.shown("stopped")
    assert notebook.shown("restart", "text/plain") == "[3, 3]"


def test_train_plot_and_serve(user):
    with opened("3_train_and_serve.ipynb", user, "SLICE, STEPS = 'v4-8', 10") as notebook:
        notebook.run_until("close")
        assert re.fullmatch(r"\('finished', 'models:/jax_lm/\d+'\)", notebook.shown("train", "text/plain"))
        assert "Reserved emulated-v4-8-0" in notebook.text("train")
        assert "emulating" not in notebook.text("train").lower()
        assert notebook.shown("plot", "image/png")
        assert notebook.type("len(losses), losses[-1].value == summary['loss']") == "(10, True)"
        answer = ast.literal_eval(notebook.shown("generate", "text/plain"))
        assert (answer["tokens"], bool(answer["text"])) == (20, True)
        notebook.run_until()
