"""Tables for notebooks. Every text is escaped here, so nothing else writes HTML."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

_CELL_STYLE = "text-align:left;vertical-align:top;padding-right:1em"
_MAX_CHARACTERS = 20_000


@dataclass(frozen=True)
class Verbatim:
    """Keeps its lines and spaces, and scrolls if it is long."""

    text: str


@dataclass(frozen=True)
class Bar:
    """A cell that shows a share as a bar."""

    share: float


Cell = str | Verbatim | Bar


def table(caption: str, rows: Iterable[Sequence[Cell]], titles: Sequence[str] = (), notes: Iterable[str] = ()) -> str:
    """Without `titles`, each row's first cell is its title."""
    head = "".join(_cell("th", title) for title in titles)
    body = "".join(
        f"<tr>{_cell('td' if titles else 'th', first)}{''.join(_cell('td', cell) for cell in rest)}</tr>"
        for first, *rest in rows
    )
    below = "".join(f"<div><small>{escape(note)}</small></div>" for note in notes)
    # The classes keep MathJax from reading what lies between two dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><div><b>{escape(caption)}</b></div>'
        f'<table style="margin-left:0;table-layout:auto">{head and f"<thead><tr>{head}</tr></thead>"}'
        f"<tbody>{body}</tbody></table>{below}</div>"
    )


def _cell(tag: str, cell: Cell) -> str:
    match cell:
        case Verbatim(text):
            style = "max-height:16em;overflow:auto;white-space:pre-wrap;margin:0;background:none"
            inside = f'<pre style="{style}">{escape(_shortened(text))}</pre>'
        case Bar(share):
            inside = f'<meter value="{share:.4f}" high="0.9"></meter> {share:.0%}'
        case _:
            inside = escape(_shortened(cell))
    return f'<{tag} style="{_CELL_STYLE}">{inside}</{tag}>'


def _shortened(text: str) -> str:
    """Both ends, since a log begins with its cause and a traceback ends with it."""
    half = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
