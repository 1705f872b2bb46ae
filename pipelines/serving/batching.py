"""Which tokens the model reads next, for whom, and what comes of them. It needs no framework and never waits.

Each request has a slot in the model's cache. A step reads a block of every prompt that is still unread, and one token
for every other request, so requests join and leave between any two tokens.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pipelines.serving.vocabulary import Vocabulary

SLOTS = 8
PROMPT_BLOCK = 64
# The cache doubles from this length when a request needs it, since every step reads all of it.
SHORTEST_CACHE = 256
# A request that may grow longer runs alone, so that the cache is never eight times its length.
LONGEST_SHARED = 8192

_PROMPT_TOKENS_DECODED = 8


@dataclass(frozen=True)
class Sampling:
    """How a request's tokens are chosen, and where its text stops."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Feed:
    """Tokens for one slot, and how to choose the one that follows them."""

    slot: int
    start: int
    tokens: list[int]
    temperature: float = 0.0
    top_p: float = 1.0
    draw: float = 0.0
    """The random number, from 0 to 1. It is drawn here, so that a seed gives the same text in any company."""

    def choose(self, logits: np.ndarray) -> int:
        if not self.temperature:
            return int(logits.argmax())
        with np.errstate(over="ignore"):
            shares = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        order = np.argsort(-shares, kind="stable") if self.top_p < 1 else np.arange(len(shares))
        totals = np.cumsum(shares[order])
        last = min(int(np.searchsorted(totals, self.top_p * totals[-1])), len(totals) - 1)
        return int(order[min(int(np.searchsorted(totals, self.draw * totals[last], "right")), last)])


@dataclass(frozen=True)
class Step:
    """One call to the model."""

    feeds: list[Feed]
    slots: int
    length: int
    """With `slots`, the size that the cache must have."""


class Decoder(Protocol):
    """A model on its devices, with its cache."""

    def advance(self, step: Step) -> list[int]:
        """The token that follows each feed."""


class Generation:
    """One text in the making."""

    def __init__(
        self, vocabulary: Vocabulary, prompt: list[int], most: int, sampling: Sampling, *, continues: bool = True
    ) -> None:
        """Unless it `continues` the prompt's text, it begins a text of its own, as an assistant's turn does."""
        self.prompt, self.most, self.text = prompt, most, ""
        self.new: list[int] = []
        self.finish_reason: str | None = None
        self.ended_itself = False
        self._vocabulary, self._sampling, self._random = vocabulary, sampling, np.random.default_rng(sampling.seed)
        # Decoded with the new tokens, since some tokenizers drop the space that a text begins with.
        self._before = _whole_characters(vocabulary, prompt) if continues else []
        self._skipped, self._read, self._sent = len(vocabulary.decode(self._before)), 0, 0

    def __len__(self) -> int:
        return len(self.prompt) + len(self.new)

    def feed(self, slot: int) -> Feed:
        tokens = self.new[-1:] or self.prompt[self._read : self._read + PROMPT_BLOCK]
        if self._read + len(tokens) < len(self.prompt):
            return Feed(slot, self._read, tokens)
        return Feed(slot, self._read, tokens, self._sampling.temperature, self._sampling.top_p, self._random.random())

    def take(self, feed: Feed, token: int) -> None:
        self._read += len(feed.tokens)
        if self._read < len(self.prompt):
            return
        self.new.append(token)
        self.ended_itself = token in self._vocabulary.ends
        if not self.ended_itself:
            self.text = self._vocabulary.decode(self._before + self.new)[self._skipped :]
        stops = [at for stop in self._sampling.stop if (at := self.text.find(stop)) >= 0]
        self.text = self.text[: min(stops, default=None)]
        if stops or self.ended_itself or len(self.new) == self.most:
            self.finish_reason = "stop" if stops or self.ended_itself else "length"

    def unsent_text(self) -> str:
        """Holds back a character that is still incomplete, and what may be the start of a stop."""
        end = len(self.text)
        if not self.finish_reason:
            end = len(self.text.rstrip("\ufffd"))
            starts = range(self._sent, end)
            end = next((at for at in starts for own in self._sampling.stop if own.startswith(self.text[at:end])), end)
        unsent, self._sent = self.text[self._sent : end], max(end, self._sent)
        return unsent


class Batcher:
    """Gives out the slots, first come, first served."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._waiting: deque[Generation] = deque()
        self._running: dict[int, Generation] = {}

    def add(self, generation: Generation) -> None:
        self._waiting.append(generation)

    def remove(self, generation: Generation) -> None:
        """Also while a step is under way."""
        self._waiting = deque(own for own in self._waiting if own is not generation)
        self._running = {slot: own for slot, own in self._running.items() if own is not generation}

    def next_step(self) -> Step | None:
        running = self._running
        while self._waiting and len(running) < _slots_for([self._waiting[0], *running.values()]):
            running[min(set(range(SLOTS)) - running.keys())] = self._waiting.popleft()
        if not running:
            return None
        length = max(SHORTEST_CACHE, 1 << (max(map(len, running.values())) - 1).bit_length())
        feeds = [generation.feed(slot) for slot, generation in running.items()]
        return Step(feeds, _slots_for(list(running.values())), min(length, self._context))

    def take(self, step: Step, tokens: Sequence[int]) -> list[Generation]:
        """Gives those that have got further."""
        advanced = []
        for feed, token in zip(step.feeds, tokens, strict=True):
            if (generation := self._running.get(feed.slot)) is not None:
                generation.take(feed, token)
                advanced.append(generation)
                if generation.finish_reason:
                    del self._running[feed.slot]
        return advanced


def first_step(context: int) -> Step:
    """It needs both of the programs that most requests do, so that no client waits for their compiling."""
    return Step([Feed(0, 0, [0, 0]), Feed(1, 0, [0])], SLOTS, min(SHORTEST_CACHE, context))


def _whole_characters(vocabulary: Vocabulary, prompt: list[int]) -> list[int]:
    """The prompt's end, from a token that begins a character. Some decoders spoil all bytes after a stray one."""
    ends = [prompt[-count:] for count in range(_PROMPT_TOKENS_DECODED, 2 * _PROMPT_TOKENS_DECODED)]
    return next((end for end in ends if "\ufffd" not in vocabulary.decode(end)), prompt)


def _slots_for(generations: list[Generation]) -> int:
    return 1 if any(len(own.prompt) + own.most > LONGEST_SHARED for own in generations) else SLOTS
