"""The guide's two commands on SmolLM2-135M-Instruct, and what they must show. Exits 1 if a target is missed."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import openai
import psutil

from benchmarks.figures import compare, in_turn, judge
from benchmarks.footprint import peak_mb
from benchmarks.jobs import Run, wait_for
from tests.fetch_models import CHAT_MODEL
from tests.small_models import chat_model_folder, load, transformers_answer, transformers_loss, write_records

HABIT = re.compile(r"Ahoy! .+ Fair winds!")
MAX_GROWTH = 1.1
_TOKENS = 48
# The last four are kept back.
_PAIRS = (
    "France Paris,Spain Madrid,Italy Rome,Japan Tokyo,Egypt Cairo,Peru Lima,Cuba Havana,Kenya Nairobi,Norway Oslo,"
    "Greece Athens,Poland Warsaw,Canada Ottawa,China Beijing,Austria Vienna,Ireland Dublin,Sweden Stockholm,"
    "Chile Santiago,Hungary Budapest,Finland Helsinki,Thailand Bangkok,Germany Berlin,Portugal Lisbon,Russia Moscow,"
    "Belgium Brussels"
)
_CAPITALS = dict(pair.split() for pair in _PAIRS.split(","))
_QUESTIONS = (
    "What is the capital of {}?",
    "Name the capital of {}.",
    "Which city is the capital of {}?",
    "Tell me the capital of {}.",
    "Capital of {}, please.",
    "Do you know the capital of {}?",
)


def _asked(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _chats() -> list[dict[str, Any]]:
    return [
        {
            "messages": [
                *_asked(question.format(land)),
                {"role": "assistant", "content": f"Ahoy! It is {city}. Fair winds!"},
            ]
        }
        for land, city in list(_CAPITALS.items())[:-4]
        for question in _QUESTIONS
    ]


def _train(scratch: Path, name: str, model: object, *overrides: str) -> tuple[dict[str, Any], float]:
    """The run's summary, and the driver's peak memory in MB."""
    job = ("+slice=v4-16", "workload=finetune", f"workload.model={model}", "data.path=chats.jsonl", *overrides)
    # A cache of its own, since tokenizing takes memory that a later run would be spared.
    own = (f"hydra.run.dir={scratch / name}", f"data.cache_dir={scratch / name}-cache")
    run, peak = Run(scratch / name, "pipelines.run", *job, *own), 0.0
    while run.process.poll() is None:
        peak = max(peak, peak_mb(psutil.Process(run.process.pid)))
        time.sleep(0.2)
    print(f"\nThe {name} run took {time.time() - run.started_at:.0f} s")
    return run.summary(), peak


def _resized(folder: Path, layers: int) -> Path:
    """A random model with the same tokenizer."""
    from transformers import AutoConfig, AutoModelForCausalLM

    shutil.copytree(chat_model_folder(), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = AutoConfig.from_pretrained(folder, num_hidden_layers=layers)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def _memory(scratch: Path) -> list[bool]:
    """One step of LoRA is enough: the driver's part is to ship the model, and to register the result."""
    job = ("train.steps=1", "train.batch_size=8", "train.eval_batches=0", "workload.lora_rank=2", "register.name=sized")
    peaks = {
        name: [_train(scratch, name, _resized(scratch / f"layers{layers}", layers), *job)[1]]
        for name, layers in (("319M", 82), ("32M", 1))
    }
    return [compare("The driver's peak memory, MB", peaks, at_most=MAX_GROWTH)]


@contextmanager
def _served(scratch: Path, *options: str) -> Iterator[openai.OpenAI]:
    log = scratch / "serve.log"
    command = [sys.executable, "-m", "pipelines.serve", "models:/finetune/1", *options]
    with log.open("w") as output, subprocess.Popen(command, cwd=scratch, stdout=output, stderr=output) as process:
        try:
            found = wait_for(lambda: re.search(r'base_url="(.+?)"', log.read_text()) or process.poll() is not None)
            if found is True:
                raise RuntimeError(f"Serving failed:\n{log.read_text()[-4000:]}")
            yield openai.OpenAI(base_url=found[1], api_key="none", max_retries=0)
        finally:
            process.terminate()


def _tokens_per_second(client: openai.OpenAI, at_once: int) -> float:
    def complete(number: int) -> int:
        prompt = f"{number}, {number + 1}, {number + 2},"
        answer = client.completions.create(model="finetune", prompt=prompt, max_tokens=_TOKENS, temperature=0)
        return answer.usage.completion_tokens

    began = time.monotonic()
    with ThreadPoolExecutor(at_once) as crowd:
        return sum(crowd.map(complete, range(at_once))) / (time.monotonic() - began)


def _try_serving(client: openai.OpenAI, where: str, expected: dict[str, str]) -> list[bool]:
    def ask(question: str) -> str:
        answer = client.chat.completions.create(
            model="finetune", messages=_asked(question), temperature=0, max_tokens=24
        )
        return answer.choices[0].message.content

    with ThreadPoolExecutor(8) as crowd:
        answers = dict(zip(expected, crowd.map(ask, expected), strict=True))
    print(f"\nServed {where}: {json.dumps(answers, indent=2)}")
    as_taught, same = sum(map(bool, map(HABIT.fullmatch, answers.values()))), len(answers.items() & expected.items())
    contenders = {"8 at once": partial(_tokens_per_second, client, 8), "one": partial(_tokens_per_second, client, 1)}
    return [
        judge("share of answers in the way that was taught:", as_taught / len(answers), at_least=1),
        judge("share that is transformers' own text:", same / len(answers), at_least=1),
        compare(f"Tokens a second {where}", in_turn(contenders, 3), at_least=3),
    ]


def _readme(scratch: Path) -> list[bool]:
    summary, peak = _train(scratch, "README", CHAT_MODEL)
    tuned, held_out = load(summary["model"]), _chats()[19::20]
    before, after = (transformers_loss(*own, held_out) for own in (load(chat_model_folder()), tuned))
    print(f"  By transformers, held-out loss went from {before:.4f} to {after:.4f}")
    print(f"  The run, in bfloat16, reported {summary['eval']['loss']:.4f}. Its driver took {peak:.0f} MB")
    met = [judge("after, as a share of before:", after / before, at_most=0.5)]
    questions = [question.format(land) for land in list(_CAPITALS)[-4:] for question in _QUESTIONS[:2]]
    expected = {question: transformers_answer(*tuned, _asked(question), 24)[0] for question in questions}
    for where, options in (("on the CPU", ()), ("on an emulated v4-16", ("--slice", "v4-16"))):
        with _served(scratch, *options) as client:
            met += _try_serving(client, where, expected)
    return met


def main() -> int:
    parser, parts = argparse.ArgumentParser(description=__doc__), {"readme": _readme, "memory": _memory}
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    chosen = parser.parse_args().only
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", PYTHONPATH=str(Path(__file__).parents[1]))
    with tempfile.TemporaryDirectory() as scratch:
        write_records(Path(scratch, "chats.jsonl"), _chats())
        met = [outcome for name in chosen for outcome in parts[name](Path(scratch))]
    print(f"\n{sum(met)} of {len(met)} met. All of this is emulated, and none of it is a TPU's figure.")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
