"""A model's chat template, rendered as transformers does it, and where the assistant's turns are in the result."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tpu_ray.core import InputError

Messages = list[dict[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# Some templates print the date. With today's, the same data would give other tokens tomorrow.
_DATE_IN_TRAINING = datetime(2025, 1, 1)
# Unicode keeps these two for a program's own use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"


def checked_messages(messages: list[Any]) -> Messages:
    """With each content as one string, and without the nulls that a table's schema adds."""
    checked = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            found = f"the role {str(message['role'])[:40]!r}" if isinstance(message, dict) and "role" in message else ""
            raise InputError(
                f"message {number} has {found or 'no role'}. "
                'A message is like {"role": "user", "content": "Hi"}, with the role system, user, assistant or tool.'
            )
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            content = "".join(str(part.get("text") or "") for part in content)
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise InputError(f"the content of message {number} must be text.")
        # Open models know OpenAI's newer name for it only as `system`.
        plain = {"role": message["role"].replace("developer", "system"), "content": content or ""}
        checked.append({key: own for key, own in message.items() if own is not None} | plain)
    return checked


def is_whole(text: str, messages: Messages) -> bool:
    """False if the template has left out a message, or a call of a tool. It may drop thoughts, and quote results."""
    said = [_after_thinking(own) for own in messages if own["role"] in ("system", "user", "assistant")]
    calls = re.findall(r"'name': '([\w.-]+)'", str([own.get("tool_calls") for own in messages]))
    return all(part in text for part in said + calls[:1])


def _after_thinking(message: dict[str, Any]) -> str:
    return str(message["content"]).rpartition("</think>")[2].strip()


@dataclass(frozen=True)
class ChatTemplate:
    """The template comes with the model, so it runs in Jinja's sandbox."""

    source: str
    special_tokens: dict[str, str]
    """By the names that templates use, such as eos_token."""
    turn_ends: tuple[str, ...]
    """The tokens that may close a turn."""

    def prompt(self, messages: Messages) -> str:
        """For the assistant to answer."""
        return self._render(messages, None, add_generation_prompt=True, now=datetime.now())

    def with_answers(self, messages: Messages, tools: Any) -> tuple[str, list[tuple[int, int]]]:
        """The whole conversation, and where each of the assistant's turns starts and ends in it."""
        text = self._render(messages, tools)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if re.search(r"\{%-?\s*generation\s*-?%\}", self.source):
            marked = self._render(messages, tools, marks=(_OPEN, _CLOSE))
            found = enumerate(re.finditer(f"{_OPEN}.*?{_CLOSE}", marked, re.S))
            spans = [(own.start() - 2 * index, own.end() - 2 * index - 2) for index, own in found]
        else:
            spans = [self._answer(text, messages, tools, index) for index in turns]
        # OpenAI's way to leave a turn out.
        left_out = {at for at, index in enumerate(turns) if messages[index].get("weight") == 0}
        if left_out and len(spans) != len(turns):
            raise InputError("a message has weight 0, but the model's chat template does not mark each turn once.")
        return text, [span for at, span in enumerate(spans) if at not in left_out]

    def _answer(self, text: str, messages: Messages, tools: Any, index: int) -> tuple[int, int]:
        """A turn is what the template adds after its prompt for the assistant.

        Some templates write the last turn unlike the others. An earlier one is then found by putting a mark in it.
        """
        before = self._render(messages[:index], tools, add_generation_prompt=True) if index else None
        if before is None or not text.startswith(before):
            marked = [*messages[:index], messages[index] | {"content": _OPEN}, *messages[index + 1 :]]
            before, found, _ = self._render(marked, tools).partition(_OPEN)
            if not (found and text.startswith(before)):
                raise InputError(f"message {index + 1} can't be found in what the model's chat template makes of it.")
        through = text if index + 1 == len(messages) else self._render(messages[: index + 1], tools)
        if text.startswith(through):
            return len(before), len(through)
        content = _after_thinking(messages[index])
        end = max(len(before), text.find(content, len(before)) + len(content))
        closing = re.compile(rf"({'|'.join(map(re.escape, self.turn_ends))})\n?").search(text, end)
        return len(before), closing.end() if closing else end

    def _render(self, messages: Messages, tools: Any, now: datetime = _DATE_IN_TRAINING, **options: Any) -> str:
        variables = {"add_generation_prompt": False, "documents": None, "strftime_now": now.strftime, **options}
        try:
            return _compiled(self.source).render(messages=messages, tools=tools, **self.special_tokens, **variables)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise InputError(f"the model's chat template refuses these messages: {str(error)[:300]}") from None


class _GenerationBlock(Extension):
    """The tag with which a template says itself what the assistant writes."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_marked", [jinja2.nodes.ContextReference()])
        return jinja2.nodes.CallBlock(call, [], [], body, lineno=line)

    def _marked(self, context: jinja2.runtime.Context, caller: Callable[[], str]) -> str:
        return caller().join(context.get("marks", ("", "")))


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


@cache
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        extensions=[_GenerationBlock, loopcontrols], trim_blocks=True, lstrip_blocks=True
    )
    # Jinja's own filter escapes for HTML.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    return environment.from_string(source, {"raise_exception": _refuse})
