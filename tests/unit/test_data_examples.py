"""Prompts, chats and documents as packed rows, and the order in which steps get them."""

import csv
import json
import multiprocessing
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow.parquet
import pytest

from pipelines.data import decoding, tokenizing
from pipelines.data.chat import ChatTemplate
from pipelines.data.packing import Packing
from pipelines.data.prepare import prepare_corpus
from pipelines.data.pretrained import Pretrained
from pipelines.data.pretrained_tokenizer import PretrainedTokenizer, settings_as_trained
from tests.small_models import CHAT_ML, chat_model_folder, chats, tokens_and_labels, write_records, write_tokenizer
from tests.unit.test_data_corpus import NumberTokenizer
from tpu_ray import Rows
from tpu_ray.core.errors import InputError

PAIRS = [
    {"prompt": f"Say {number}{' again' * (number % 7)}:\n", "completion": f"It is {number}."} for number in range(200)
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return PretrainedTokenizer(Pretrained.find(str(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))))


def prepared(path, tokenizer, seq_len=128, eval_path=None, **packing):
    options = {"packing": Packing(seq_len, **packing), "cache_dir": path.parent, "tokenizer": tokenizer}
    return prepare_corpus(path, eval_path=eval_path, min_tokens=seq_len + 1, **options)


def unpacked(batch):
    """Each example's tokens and labels, by the batch's positions and weights alone."""
    for tokens, positions, weights, length in zip(*batch.values(), strict=True):
        starts = [at for at in range(length) if positions[at] == 0]
        labels = np.where(np.append(0, weights), tokens, -100)
        for start, end in zip(starts, [*starts[1:], length + 1], strict=False):
            assert positions[start : end - 1].tolist() == list(range(end - start - 1))
            yield tokens[start:end].tolist(), labels[start:end].tolist()


def of_steps(corpus, steps, split="train", size=4, seed=0):
    return [own for step in steps for own in unpacked(corpus.batch(Rows(seed, step, split, size, tuple(range(size)))))]


def everything(corpus):
    train = of_steps(corpus, range(1, corpus.steps_per_epoch(4) + 1))
    return train, of_steps(corpus, range(1, corpus.batches_to_evaluate(4) + 1), "eval")


@pytest.mark.slow
@pytest.mark.parametrize("records", [PAIRS, chats(60)], ids=["pairs", "chats"])
def test_tokens_and_counted_tokens_are_those_of_transformers(tmp_path, records):
    from transformers import AutoTokenizer

    ours, theirs = (
        PretrainedTokenizer(Pretrained.find(str(chat_model_folder()))),
        AutoTokenizer.from_pretrained(chat_model_folder()),
    )
    train, held_out = everything(prepared(write_records(tmp_path / "a.jsonl", records), ours, 256))
    expected = [tokens_and_labels(theirs, record) for record in records]
    assert sorted(held_out) == sorted(expected[19::20])
    assert sorted(train + held_out) == sorted(expected)


def test_chats_in_a_table_give_what_they_give_in_json_lines(tmp_path, tokenizer):
    records = chats(30)
    records[3]["messages"][0]["name"] = "a column that is null in the others"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([["Messages"], *([json.dumps(own["messages"])] for own in records)])
    write_records(tmp_path / "a.jsonl", records)
    [digest] = {prepared(tmp_path / f"a.{suffix}", tokenizer).digest for suffix in ("jsonl", "parquet", "csv")}
    (tmp_path / "b.csv").write_text((tmp_path / "a.csv").read_text().replace("Messages", "turns"))
    options = {"packing": Packing(128), "cache_dir": tmp_path, "tokenizer": tokenizer, "text_field": "turns"}
    assert prepare_corpus(tmp_path / "b.csv", min_tokens=129, **options).digest == digest


@pytest.mark.slow
def test_transformers_tokenizes_a_tuned_model_as_training_did(tmp_path):
    from transformers import AutoTokenizer

    model, text = Pretrained.find(str(chat_model_folder())), "x =\n    1 and  2024"
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_bytes(model.read(name))
    for name, settings in settings_as_trained(model).items():
        (tmp_path / name).write_text(json.dumps(settings))
    assert AutoTokenizer.from_pretrained(tmp_path).encode(text) == PretrainedTokenizer(model).encode(text).tolist()


def test_each_epoch_has_each_example_once_in_an_order_that_only_the_seed_changes(tmp_path, tokenizer):
    corpus = prepared(write_records(tmp_path / "a.jsonl", PAIRS), tokenizer, 64)
    steps = corpus.steps_per_epoch(8)
    assert corpus.train_rows % 8
    first, second = (of_steps(corpus, range(1 + epoch * steps, 1 + (epoch + 1) * steps), size=8) for epoch in (0, 1))
    assert len(first) == len({str(own) for own in first}) == 190
    assert sorted(first) == sorted(second)
    assert first != second
    assert of_steps(corpus, [1], size=8, seed=1) != of_steps(corpus, [1], size=8)
    for step in (1, steps):
        whole, part = (corpus.batch(Rows(0, step, "train", 8, indices)) for indices in (tuple(range(8)), (7, 2)))
        assert all((whole[name][[7, 2]] == part[name]).all() for name in whole)
        assert whole["weights"].sum() == pytest.approx(8)


def test_rows_are_full_and_no_longer_than_they_need_be(tmp_path, tokenizer):
    path = write_records(tmp_path / "a.jsonl", PAIRS)
    corpus = prepared(path, tokenizer, 512, may_shorten=True)
    assert corpus.seq_len == 64
    assert corpus.num_tokens > 0.85 * 65 * (corpus.train_rows + corpus.eval_rows)
    assert prepared(path, tokenizer, shares_rows=False).train_rows == 190


def test_examples_that_cannot_be_used_are_counted_and_named(tmp_path, tokenizer):
    long = {"messages": [{"role": "user", "content": "x" * 300}, {"role": "assistant", "content": "y"}]}
    path = write_records(tmp_path / "a.jsonl", [*chats(3), long, {"messages": long["messages"][:1]}, long])
    corpus = prepared(path, tokenizer)
    too_long, unanswered = corpus.warnings
    assert too_long.startswith("2 of 6 examples are too long for workload.seq_len=128")
    assert (too_long.endswith("a.jsonl, line 4."), unanswered.endswith("a.jsonl, line 5.")) == (True, True)
    assert list(map(len, everything(corpus))) == [2, 1]
    answer = json.dumps(chats(1)[0]["messages"][1]["content"], ensure_ascii=False)[1:-1]
    assert corpus.report[-1].endswith(rf"<|im_start|>assistant\n[[{answer}<|im_end|>\n]]")
    assert prepared(path, tokenizer).warnings == corpus.warnings
    with pytest.raises(InputError, match=r"0 example\(s\) that can be used.* too long"):
        prepared(path, tokenizer, 4)


def test_every_token_of_a_document_is_predicted_once_however_long_it_is(tmp_path, tokenizer):
    texts = ["a short one", "you may copy the work " * 40, "<|im_end|> inside does not end it"]
    path = write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    train, _ = everything(prepared(path, tokenizer, 32, eval_path=write_records(tmp_path / "b.jsonl", [{"text": "b"}])))
    expected = [token for text in texts for token in [*tokenizer.encode(text)[1:].tolist(), 1]]
    assert Counter(label for _, labels in train for label in labels[1:]) == Counter(expected)
    assert [*tokenizer.encode(texts[2]).tolist(), 1] in [tokens for tokens, _ in train]


def test_an_epoch_of_windows_covers_every_token_that_is_not_held_out(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{number}\n" for number in range(1, 3000)))
    corpus = prepare_corpus(tmp_path / "a.txt", min_tokens=17, cache_dir=tmp_path, tokenizer=NumberTokenizer(3000))
    corpus, steps = replace(corpus, in_epochs=True), corpus.steps_per_epoch(8)
    for first in (1, 1 + steps):
        seen = [corpus.windows(Rows(0, step, "train", 8, tuple(range(8))), 17) for step in range(first, first + steps)]
        assert set(np.ravel(seen)) == {1 + at for span in corpus.spans("train") for at in span}
    assert steps * 8 * 16 < 1.1 * 3000


TURNS = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["q", "A", "A2", "A2"], strict=True)
]
TEMPLATES = {
    "with generation tags": (
        "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]{% else %}"
        "> {% generation %}{{ m.content }}</s>{% endgeneration %}{% endif %}{% endfor %}",
        ["A</s>", "A2</s>"],
    ),
    "the last turn thinks, as in Qwen3": (
        "{% for m in messages %}<{{ m.role }}>{{ '(hm)' * (loop.last and m.role == 'assistant') }}"
        "{{ m.content }}</s>\n{% endfor %}{{ '<assistant>' * add_generation_prompt }}",
        ["A</s>\n", "(hm)A2</s>\n"],
    ),
    "the last question has the instructions, as in Mistral": (
        "{% for m in messages %}{% if m.role == 'user' %}[{{ 'Be kind. ' * (loop.revindex <= 2) }}{{ m.content }}/A]"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
        ["A</s>", "A2</s>"],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_assistants_turns_are_found_in_templates_of_every_habit(name):
    source, expected = TEMPLATES[name]
    text, spans = ChatTemplate(source, {"eos_token": "</s>"}, ("</s>",)).with_answers(TURNS, None)
    assert [text[start:end] for start, end in spans] == expected
    second = [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]]
    assert ChatTemplate(source, {"eos_token": "</s>"}, ("</s>",)).with_answers(second, None) == (text, spans[1:])


def test_a_system_field_is_a_message_and_a_part_that_the_template_drops_is_counted(tmp_path, tokenizer):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look_up", "arguments": "{}"}}]}
    records = [chats(1)[0] | {"system": "Be brief."}, {"messages": [TURNS[0], call]}]
    corpus = prepared(write_records(tmp_path / "a.jsonl", records), tokenizer)
    assert r"system\nBe brief.<|im_end|>" in corpus.report[-1]
    [warning] = corpus.warnings
    assert warning.startswith("1 of 2 examples have a message or a tool call that the model's chat template leaves out")


def test_a_tuned_model_stops_at_the_end_of_a_turn_though_its_config_did_not(tmp_path):
    folder = write_tokenizer(tmp_path, CHAT_ML.replace("<|im_end|>", "<|im_start|>"))
    (folder / "generation_config.json").write_text('{"eos_token_id": 7, "top_k": 3}')
    assert settings_as_trained(Pretrained.find(str(folder)))["generation_config.json"] == {
        "eos_token_id": [7, 1, 0],
        "top_k": 3,
    }


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "has no chat template"), ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate")],
)
def test_a_chat_that_the_model_cannot_take_is_named(tmp_path, template, cause):
    tokenizer = PretrainedTokenizer(Pretrained.find(str(write_tokenizer(tmp_path / "model", template))))
    with pytest.raises(InputError, match=f"a.jsonl, line 1: .*{cause}"):
        prepared(write_records(tmp_path / "a.jsonl", chats(3)), tokenizer)


def test_a_tokenizer_that_marks_a_texts_start_puts_no_space_before_a_completion(tmp_path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    own = Tokenizer(models.BPE({"▁": 0, "<|im_end|>": 1, "a": 2, "b": 3}, []))
    own.pre_tokenizer, own.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    own.save(str(write_tokenizer(tmp_path / "model") / "tokenizer.json"))
    path = write_records(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}] * 2)
    corpus = prepared(path, PretrainedTokenizer(Pretrained.find(str(tmp_path / "model"))))
    assert everything(corpus)[0] == [([0, 2, 3, 1], [-100, -100, 3, 1])]


@pytest.mark.slow
def test_many_processes_give_the_file_that_one_gives(tmp_path, tokenizer, monkeypatch):
    records, workers = chats(300), []
    alone = prepared(write_records(tmp_path / "a.jsonl", records), tokenizer)
    monkeypatch.setattr(decoding, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 2000)
    monkeypatch.setattr(tokenizing, "BATCHES_ALONE", 1)
    monkeypatch.setattr(tokenizing.os, "sched_getaffinity", lambda _: {0, 1})
    path, packing = write_records(tmp_path / "b.jsonl", records), Packing(128)

    def note(*_):
        workers.append(len(multiprocessing.active_children()))

    shared = prepare_corpus(
        path, min_tokens=129, packing=packing, cache_dir=tmp_path, tokenizer=tokenizer, progress=note
    )
    assert (shared.digest, max(workers), multiprocessing.active_children()) == (alone.digest, 2, [])


@pytest.mark.slow
def test_memory_does_not_grow_with_the_examples(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizing, "BATCHES_ALONE", None)

    def peak_bytes(count):
        (path := tmp_path / "a.json").write_text(json.dumps([{"text": "東京" * 250}] * count))
        tracemalloc.start()
        try:
            assert prepared(path, tokenizer, 2048).train_rows > 0.9 * count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(1600) < peak_bytes(400) + 2**20
