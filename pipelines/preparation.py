"""All that is settled before there is a cluster."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipelines import validation
from pipelines.config import Config
from pipelines.data.corpus import Corpus
from pipelines.data.delivery import check_deliverable
from pipelines.data.examples import Examples
from pipelines.data.formats import LEGACY
from pipelines.data.packing import Packing
from pipelines.data.prepare import prepare_corpus
from pipelines.data.pretrained import Pretrained
from pipelines.data.pretrained_tokenizer import PretrainedTokenizer
from pipelines.lineage import CORPUS_SETTING, ORDER_SETTING, Lineage
from pipelines.recipe import Recipe
from tpu_ray import TrainConfig
from tpu_ray.app import GangSpec, Terminal, check_tracking_uri, checkpoint_folder, loop_settings, parse_probe
from tpu_ray.core import InputError, size

FINETUNE, HF_CAUSAL_LM = "pipelines.workloads.finetune.Finetune", "pipelines.workloads.hf_causal_lm.HfCausalLm"

_LONGEST_CHOSEN_ROW = 2048
# Until the data has said how many steps its epochs are.
_ANY_STEPS = 2**31
# A corpus smaller than this is ready before a bar could be read.
_WORTH_A_BAR_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Prepared:
    """A checked config, and all that has been made from it without a cluster."""

    config: Config
    spec: GangSpec
    train: TrainConfig
    recipe: Recipe
    corpus: Corpus | Examples | None
    lineage: Lineage
    probe_bytes: int
    pretrained: Pretrained | None = None
    data_report: tuple[str, ...] = ()

    @property
    def trains(self) -> bool:
        return bool({"train", "evaluate"} & set(self.config.pipeline.stages))

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the weights, under the names by which users set it."""
        arguments = dict(self.recipe.arguments)
        return {
            **loop_settings(self.train.seed, self.train.batch_size),
            "model": arguments.pop("model") if arguments.get("model") == self.config.model else {},
            "workload": {"_target_": self.recipe.target, **arguments},
            CORPUS_SETTING: self.corpus and self.corpus.identity,
            **({ORDER_SETTING: "in epochs"} if isinstance(self.corpus, Corpus) and self.corpus.in_epochs else {}),
        }

    def recipe_with(self, corpus: Corpus | Examples | None, model_copy: str | None = None) -> Recipe:
        """Without `model_copy`, a pretrained model is read from the driver's own folder."""
        given: dict[str, Any] = {"corpus": corpus} if corpus else {}
        if self.recipe.target in (FINETUNE, HF_CAUSAL_LM):
            given["model_name"] = self.recipe.arguments["model"]
        if self.recipe.target == FINETUNE:
            given["steps"] = self.train.steps
        recipe = replace(self.recipe, given=given)
        if recipe.pretrained and self.pretrained:
            return replace(
                recipe, arguments=recipe.arguments | {recipe.pretrained: model_copy or self.pretrained.folder}
            )
        return recipe


def bytes_progress(terminal: Terminal, title: str) -> Callable[[int, int | None], None]:
    def show(done: int, total: int | None) -> None:
        if (total or done) > _WORTH_A_BAR_BYTES:
            terminal.progress(title, done, total, f"{size(done)} of {size(total)}")

    return show


def prepare(config: Config, run_dir: Path, overrides: list[str], terminal: Terminal) -> Prepared:
    typed = {text.lstrip("+").partition("=")[0] for text in overrides}
    check_tracking_uri(config.mlflow.tracking_uri)
    lineage = Lineage.of(config, run_dir, "hydra.run.dir" in typed)
    recipe = Recipe.of(config.workload)
    spec = validation.gang_spec(config, recipe.framework)
    if config.train.epochs and (recipe.corpus is None or "train.steps" in typed):
        problem = "Set either it or train.steps" if recipe.corpus else "This workload reads none, so set train.steps"
        raise InputError(f"train.epochs counts passes over data.path. {problem}.")
    train = validation.train_config(config, spec, _ANY_STEPS if config.train.epochs else config.train.steps)
    prepared = Prepared(config, spec, train, recipe, None, lineage, parse_probe(config.memory.probe, spec.shape))
    fits = "fit" in config.pipeline.stages
    if prepared.trains or (fits and config.fit.search != "batch"):
        _require_even_microbatches(recipe, train.batch_size, train.layout(spec.shape, spec.num_slices).row_parts)
    if prepared.trains and train.init_from and not lineage.resuming:
        checkpoint_folder(train.init_from)  # What the driver can already see to be wrong.
    if fits and config.fit.search and recipe.framework != "jax":
        raise InputError(
            "fit.search compiles each answer, which only JAX workloads allow. Leave it out for a lower bound."
        )
    if recipe.pretrained and (prepared.trains or fits):
        prepared = replace(prepared, pretrained=Pretrained.find(recipe.arguments[recipe.pretrained]))
    if recipe.corpus is not None and (prepared.trains or fits):
        prepared = _with_data(prepared, _corpus_of_this_run(prepared, terminal), terminal)
    if prepared.trains:
        lineage.look_ahead(prepared.settings, prepared.train.steps)
    return prepared


def _require_even_microbatches(recipe: Recipe, batch_size: int, row_parts: int) -> None:
    count = recipe.target in (FINETUNE, HF_CAUSAL_LM) and recipe.arguments.get("microbatches")
    if count and batch_size % (count * row_parts):
        raise InputError(
            f"workload.microbatches is {count}, and each is split {row_parts} ways among the devices. "
            f"So train.batch_size must be a multiple of {count * row_parts}, but it is {batch_size}."
        )


def _with_data(prepared: Prepared, corpus: Corpus | Examples, terminal: Terminal) -> Prepared:
    """Settles what depends on the data's size, and says what was read."""
    config, train = prepared.config, prepared.train
    check_deliverable(corpus, ship=config.cluster == "emulate")
    per_epoch, eval_batches = corpus.steps_per_epoch(train.batch_size), train.eval_batches
    if config.train.epochs:
        config.train.steps = max(1, math.ceil(round(config.train.epochs * per_epoch, 6)))
    if isinstance(corpus, Examples):
        corpus = replace(corpus, eval_batches=eval_batches if corpus.is_text or not eval_batches else None)
        eval_batches = corpus.batches_to_evaluate(train.batch_size)
    else:
        corpus = replace(corpus, in_epochs=bool(config.train.epochs))
    train = replace(validation.train_config(config, prepared.spec, config.train.steps), eval_batches=eval_batches)
    report, is_in_epochs = corpus.report, isinstance(corpus, Examples) or corpus.in_epochs
    if is_in_epochs:
        report += (f"  An epoch is {per_epoch:,} step(s), and the run has {train.steps / per_epoch:.3g} epoch(s)",)
    elif config.data.path is None:
        report = ()
    if report:
        terminal.say("\n".join(report))
    for warning in corpus.warnings:
        terminal.warn(warning)
    return replace(prepared, train=train, corpus=corpus, data_report=(*report, *corpus.warnings))


def _corpus_of_this_run(prepared: Prepared, terminal: Terminal) -> Corpus | Examples:
    """A run that the first release began goes on with its files as that release read them."""
    format, earlier = prepared.config.data.format, prepared.lineage.earlier_corpus()
    if earlier is None or format is not None:
        return _corpus(prepared, format, terminal)
    try:
        found: Corpus | Examples | InputError = _corpus(prepared, None, terminal)
    except InputError as error:
        found = error
    if isinstance(found, InputError) or found.identity != earlier:
        with suppress(InputError):
            if (legacy := _corpus(prepared, LEGACY, terminal)).identity == earlier:
                warning = (
                    f"This run began with data.format={LEGACY}, and goes on so. A new run reads the files otherwise."
                )
                return replace(legacy, warnings=(warning,))
    if isinstance(found, InputError):
        raise found
    return found


def _corpus(prepared: Prepared, format: str | None, terminal: Terminal) -> Corpus | Examples:
    data, wanted, model = prepared.config.data, prepared.recipe.corpus or {}, prepared.pretrained
    context, packing = model and model.context, None
    seq_len = int(wanted["seq_len"] or min(_LONGEST_CHOSEN_ROW, context or _LONGEST_CHOSEN_ROW))
    # XLA clamps a position that is out of range, so a longer row would train without an error.
    if model and context and seq_len > context:
        raise InputError(f"{model.name} takes at most {context} tokens a row, but seq_len is {seq_len}.")
    if takes := wanted.get("examples"):
        takes_text = takes == "always" or bool(prepared.config.train.epochs)
        packing = Packing(seq_len, may_shorten=not wanted["seq_len"], shares_rows=data.pack, takes_text=takes_text)
    try:
        return prepare_corpus(
            data.path,
            eval_path=data.eval_path,
            min_tokens=seq_len + 1,
            packing=packing,
            cache_dir=data.cache_dir,
            tokenizer=PretrainedTokenizer(model) if model else None,
            progress=bytes_progress(terminal, "Preparing the corpus"),
            text_field=data.text_field,
            format=format,
            encoding=data.encoding,
            token_dtype=data.token_dtype,
        )
    finally:
        terminal.end_progress()
