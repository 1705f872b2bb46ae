import json
import logging
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.records import read_events
from tpu_ray.core import redaction
from tpu_ray.core.errors import InputError
from tpu_ray.tracking.mlflow.batch import Batch, StepSet
from tpu_ray.tracking.run_folder import RunFolder, events_from


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_an_event_is_on_disk_at_once_as_strict_json(tmp_path):
    RunFolder(tmp_path).emit(
        "step", step=np.int64(3), metrics={"a": float("nan"), "b": np.float32("-inf")}, where=Path("/x"), text="a\nb"
    )
    event = strict_json((tmp_path / "events.jsonl").read_text())
    assert event.pop("time") > 0
    assert event == {
        "event": "step",
        "version": 1,
        "launch": 1,
        "step": 3,
        "metrics": {"a": "NaN", "b": "-Infinity"},
        "where": "/x",
        "text": "a\nb",
    }


def test_threads_do_not_tear_each_others_events(tmp_path):
    folder = RunFolder(tmp_path)

    def emit(first):
        for step in range(first, first + 50):
            folder.emit("step", step=step, padding="x" * 9000)

    threads = [threading.Thread(target=emit, args=(first,)) for first in range(0, 200, 50)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(event["step"] for event in read_events(tmp_path)) == list(range(200))


def test_secrets_reach_no_file_even_when_json_would_escape_them(tmp_path):
    secret = 'hun"ter\\é2'
    redaction.remember(secret)
    folder = RunFolder(tmp_path)
    folder.emit("run_started", params={"env": [secret]}, error=ValueError(secret))
    folder.write_summary({"uri": "http://me:hunter3@host", "note": secret})
    folder.write_text("config.yaml", secret)
    folder.log(secret)
    texts = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any("hun" in text for text in texts)
    assert strict_json((tmp_path / "summary.json").read_text()) == {
        "uri": "http://me:***@host",
        "note": "***",
        "version": 1,
    }


def test_a_secret_that_spells_a_status_does_not_hide_it(tmp_path):
    redaction.remember("finished")
    RunFolder(tmp_path).emit("run_ended", status="finished")
    assert next(read_events(tmp_path))["status"] == "finished"


@pytest.mark.filterwarnings("always")
def test_the_log_takes_info_warnings_and_tracebacks_as_plain_text(tmp_path):
    log = logging.getLogger("some.library")
    with RunFolder(tmp_path).capture_logs():
        log.debug("too fine")
        log.info("\x1b[31mred\x07")
        warnings.warn("getting old", stacklevel=1)
        try:
            raise KeyError("postgresql://me:" + "hunter2@db")
        except KeyError:
            log.exception("it broke")
    log.warning("afterwards")
    text = (tmp_path / "run.log").read_text()
    for present in ("some.library: red\n", "getting old", "Traceback", "me:***@db"):
        assert present in text
    for absent in ("too fine", "afterwards", "me:hunter2"):
        assert absent not in text


def test_a_reused_folder_loses_nothing_after_a_torn_line(tmp_path):
    first = RunFolder(tmp_path)
    first.emit("step", step=1)
    first.write_summary({"status": "failed"})
    first.write_text("config.yaml", "old")
    with (tmp_path / "events.jsonl").open("a") as file:
        file.write('{"event": "st')
    assert [event["step"] for event in read_events(tmp_path / "events.jsonl")] == [1]

    second = RunFolder(tmp_path)
    assert not (tmp_path / "summary.json").exists()
    second.emit("step", step=2)
    second.write_text("config.yaml", "new")
    assert [(event["launch"], event["step"]) for event in read_events(tmp_path)] == [(1, 1), (2, 2)]
    assert (tmp_path / "config.yaml").read_text() == "new"
    assert (tmp_path / "launches/1/files/config.yaml").read_text() == "old"
    assert "failed" in (tmp_path / "launches/1/files/summary.json").read_text()


def test_a_half_written_event_is_read_once_it_is_whole(tmp_path):
    path = tmp_path / "events.jsonl"
    path.write_text('{"event": "a"}\n{"event"')
    [(_, offset)] = events_from(path, 0)
    path.write_text('{"event": "a"}\n{"event": "b"}\n')
    assert [event for event, _ in events_from(path, offset)] == [{"event": "b"}]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"event": "step", "version": 2}\n')
    with pytest.raises(InputError, match="format version 2"):
        list(read_events(tmp_path))


def test_a_folder_that_cannot_be_made_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="run folder"):
        RunFolder(tmp_path / "file" / "run")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_warns_once_and_the_events_follow_when_there_is_room(tmp_path, caplog):
    folder = RunFolder(tmp_path)
    full = [tmp_path / "events.jsonl", tmp_path / "run.log"]
    for path in full:
        path.symlink_to("/dev/full")
    with folder.capture_logs():
        for step in range(3):
            folder.emit("step", step=step)
    assert not folder.flush()
    [warning] = caplog.messages
    assert "No space left" in warning

    for path in full:
        path.unlink()
    assert folder.flush()
    assert [event["step"] for event in read_events(tmp_path)] == [0, 1, 2]


def test_events_map_to_flat_params_and_first_points():
    batch = Batch()
    batch.add({"event": "a", "time": 1.5, "params": {"m": {"n": 2, "l": [1], "o": None}}, "metrics": {"top@1": 1}})
    batch.add({"event": "b", "time": 2, "step": 7, "metrics": {"x": "Infinity", "word": "high", "unknown": None}})
    batch.add({"event": "b", "time": 3, "step": 7, "metrics": {"x": 0}})
    batch.add({"event": "b", "time": 3, "step": 2**64, "metrics": {"far": 0}})
    batch.add({"event": "run_ended", "time": 4, "status": "interrupted", "tags": {"emulated": True}})
    assert batch.params == {"m.n": "2", "m.l": "[1]", "m.o": "null"}
    assert batch.tags == {"emulated": "true"}
    assert list(batch.points.values()) == [("top_1", 1, 1500, 0), ("x", float("inf"), 2000, 7)]
    assert (batch.unusable, batch.status, batch.last_event_ms) == ({"word", "far"}, "KILLED", 4000)


@given(st.sets(st.integers(-5000, 10000) | st.integers()))
def test_a_step_set_behaves_like_a_set(steps):
    step_set = StepSet()
    for step in steps:
        step_set.add(step)
    for step in {near + distance for near in steps for distance in (-4096, -1, 0, 1, 4096)}:
        assert (step in step_set) == (step in steps)
