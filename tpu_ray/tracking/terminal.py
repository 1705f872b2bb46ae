"""Lines and one progress bar. Off a terminal, plain lines only."""

import math
import sys
import time
from contextlib import suppress
from functools import partial
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.text import Text

from tpu_ray.core.redaction import redact
from tpu_ray.core.text import plain
from tpu_ray.core.write_queue import WriteQueue

_PLAIN_PROGRESS_EVERY_S = 10
# So that a line stays ahead of what the caller prints next.
_LINE_WAIT_S = 0.05
_MAX_PROGRESS_BACKLOG = 100


class Terminal:
    """A command's output. Secrets and control characters never reach it."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self.writes = WriteQueue("tpu-ray-terminal")
        self._stream = stream or sys.stdout
        self._console = Console(file=self._stream, soft_wrap=True, highlight=False)
        self._errors = Console(file=sys.stderr, soft_wrap=True, highlight=False)
        self._bar: tuple[Progress, TaskID] | None = None
        self._first: tuple[float, float] | None = None
        self._shown_at = -math.inf

    def say(self, text: str, style: str = "") -> None:
        self.writes.put(partial(self._say, text, style), _LINE_WAIT_S)

    def remark(self, text: str) -> None:
        """On standard error, so that it stays out of a script's piped output."""
        self.writes.put(partial(self._complain, text, ""), _LINE_WAIT_S)

    def warn(self, text: str) -> None:
        self.writes.put(partial(self._complain, f"Warning: {text}", "yellow"), _LINE_WAIT_S)

    def fail(self, text: str) -> None:
        self.end_progress()
        self.writes.put(partial(self._complain, text, "red"))

    def progress(self, title: str, done: float, total: float | None, detail: str) -> None:
        if self.writes.backlog < _MAX_PROGRESS_BACKLOG:
            self.writes.put(partial(self._progress, title, done, total, detail))

    def end_progress(self) -> None:
        self.writes.put(self._end_progress)

    def _say(self, text: str, style: str = "") -> None:
        # After SIGHUP there is no terminal, and the save must go on.
        with suppress(OSError):
            if self._bar or (style and self._console.is_terminal):
                self._console.print(Text(redact(plain(text)), style))
            else:
                self._write(self._stream, text)

    def _progress(self, title: str, done: float, total: float | None, detail: str) -> None:
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            bar, task = self._bar = self._bar or self._start_bar(title, done)
            bar.update(task, completed=done, total=total, detail=detail)
            return
        now = time.monotonic()
        began, done_then = self._first = self._first or (now, done)
        if now - self._shown_at >= _PLAIN_PROGRESS_EVERY_S:
            self._shown_at = now
            left = (
                f", {(total - done) * (now - began) / (done - done_then):.0f} s left"
                if total and done > done_then
                else ""
            )
            self._say(f"{title}: {detail}{left}")

    def _end_progress(self) -> None:
        bar, self._bar, self._first, self._shown_at = self._bar, None, None, -math.inf
        if bar:
            with suppress(OSError):
                bar[0].stop()

    def _start_bar(self, title: str, done: float) -> tuple[Progress, TaskID]:
        parts = (
            TextColumn(title),
            BarColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            TimeRemainingColumn(),
        )
        bar = Progress(*parts, console=self._console, transient=True, refresh_per_second=4)
        task = bar.add_task(title, completed=int(done), detail="")
        bar.start()
        return bar, task

    def _complain(self, text: str, style: str) -> None:
        with suppress(OSError):
            if self._errors.is_terminal:
                first, *rest = redact(plain(text)).split("\n", 1)
                (self._console if self._bar else self._errors).print(
                    Text("\n").join([Text(first, style), *map(Text, rest)])
                )
            else:
                self._write(sys.stderr, text)

    @staticmethod
    def _write(stream: TextIO, text: str) -> None:
        encoding = stream.encoding or "utf-8"
        stream.write(redact(plain(text)).encode(encoding, "replace").decode(encoding) + "\n")
        stream.flush()
