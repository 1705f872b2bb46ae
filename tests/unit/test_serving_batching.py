"""Slots, sampling and streamed text, with a model that is a table."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.serving.batching import LONGEST_SHARED, PROMPT_BLOCK, SLOTS, Batcher, Feed, Generation, Sampling
from pipelines.serving.vocabulary import Bytes


def generation(prompt=b"p", most=50, **sampling):
    return Generation(Bytes(), list(prompt), most, Sampling(**sampling))


@given(st.text("abé東\n", max_size=12), st.lists(st.text("abé\n", min_size=1, max_size=3), max_size=2))
def test_streamed_parts_add_up_to_the_text_before_the_first_stop(text, stops):
    own, parts = generation(stop=tuple(stops)), []
    for token in text.encode() + b"\0":
        if not own.finish_reason:
            own.take(own.feed(0), token)
            parts.append(own.unsent_text())
    shortest = next((text[:end] for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)), text)
    expected = shortest[: min((shortest.index(stop) for stop in stops if stop in shortest), default=None)]
    assert ("".join(parts), own.text, own.finish_reason) == (expected, expected, "stop")


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 9), st.integers(0, 12)), min_size=1, max_size=14))
def test_every_request_gets_its_own_text_whoever_joins_or_leaves(requests):
    """The model's token is a checksum of all that its slot has read."""
    batcher, cache = Batcher(10_000), {}
    made = [generation(bytes([1 + index]) * length, most) for index, (length, most, _) in enumerate(requests)]
    quitter = generation(b"q" * 70, 99)
    batcher.add(quitter)
    for turn in range(200):
        for own, (_, _, arrival) in zip(made, requests, strict=True):
            if arrival == turn:
                batcher.add(own)
        if step := batcher.next_step():
            assert len({feed.slot for feed in step.feeds}) == len(step.feeds) <= step.slots
            for feed in step.feeds:
                cache[feed.slot] = cache.get(feed.slot, [])[: feed.start] + feed.tokens
                assert len(feed.tokens) <= PROMPT_BLOCK
                assert len(cache[feed.slot]) == feed.start + len(feed.tokens) <= step.length
            if turn == 3:
                batcher.remove(quitter)
            batcher.take(step, [1 + sum(cache[feed.slot]) % 127 for feed in step.feeds])
    for own in made:
        assert own.new == [1 + sum(own.prompt + own.new[:at]) % 127 for at in range(own.most)]


def test_a_prompt_is_not_cut_inside_a_character_for_a_decoder_that_would_spoil_the_answer():
    from tokenizers import decoders

    class ByteFallback(Bytes):
        def decode(self, tokens):
            return decoders.ByteFallback().decode([f"<0x{token:02X}>" for token in tokens])

    own = Generation(ByteFallback(), list("ሰላም ሰላም".encode()), 4, Sampling())
    for token in "\nሰ".encode():
        own.take(own.feed(0), token)
    assert own.text == "\nሰ"


def test_requests_share_steps_but_a_very_long_one_runs_alone_and_in_its_turn():
    batcher, sizes = Batcher(10**6), []
    for own in [*(generation(most=1) for _ in range(SLOTS + 1)), generation(most=LONGEST_SHARED), generation(most=1)]:
        batcher.add(own)
    while step := batcher.next_step():
        sizes.append((len(step.feeds), step.slots))
        batcher.take(step, [0] * len(step.feeds))
    assert sizes == [(SLOTS, SLOTS), (1, SLOTS), (1, 1), (1, SLOTS)]


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (0, 1, [0, 1, 0, 0]),
        (1, 1, [0.1, 0.6, 0, 0.3]),
        (0.5, 1, [1 / 46, 36 / 46, 0, 9 / 46]),
        (1, 0.7, [0, 2 / 3, 0, 1 / 3]),
        (1, 0, [0, 1, 0, 0]),
        (1e-320, 1, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_temperature_and_top_p_say(temperature, top_p, expected):
    logits = np.array([np.log(0.1), np.log(0.6), -np.inf, np.log(0.3)], np.float32)
    drawn = Counter(Feed(0, 0, [0], temperature, top_p, draw / 1000).choose(logits) for draw in range(1000))
    assert [drawn[token] / 1000 for token in range(4)] == pytest.approx(expected, abs=2e-3)
