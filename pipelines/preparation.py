"""All that is settled before there is a cluster."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipelines import validation
from pipelines.config import Config
from pipelines.data.corpus import Corpus
from pipelines.data.delivery import check_deliverable
from pipelines.data.prepare import prepare_corpus
from pipelines.data.pretrained import Pretrained
from pipelines.data.pretrained_tokenizer import PretrainedTokenizer, require_context
from pipelines.lineage import CORPUS_SETTING, Lineage
from pipelines.recipe import Recipe
from tpu_ray import TrainConfig
from tpu_ray.app import GangSpec, Terminal, check_tracking_uri, checkpoint_folder, loop_settings, parse_probe
from tpu_ray.core import InputError, size

# A corpus smaller than this is ready before a bar could be read.
_WORTH_A_BAR_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Prepared:
    """A checked config, and all that has been made from it without a cluster."""

    config: Config
    spec: GangSpec
    train: TrainConfig
    recipe: Recipe
    corpus: Corpus | None
    lineage: Lineage
    probe_bytes: int
    pretrained: Pretrained | None = None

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
            CORPUS_SETTING: self.corpus and self.corpus.digest,
        }

    def recipe_with(self, corpus: Corpus | None, model_copy: str | None = None) -> Recipe:
        """Without `model_copy`, a pretrained model is read from the driver's own folder."""
        recipe = replace(self.recipe, given={"corpus": corpus} if corpus else {})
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


def prepare(config: Config, run_dir: Path, run_dir_was_given: bool, terminal: Terminal) -> Prepared:
    check_tracking_uri(config.mlflow.tracking_uri)
    lineage = Lineage.of(config, run_dir, run_dir_was_given)
    recipe = Recipe.of(config.workload)
    spec = validation.gang_spec(config, recipe.framework)
    train = validation.train_config(config, spec)
    prepared = Prepared(config, spec, train, recipe, None, lineage, parse_probe(config.memory.probe, spec.shape))
    fits = "fit" in config.pipeline.stages
    if prepared.trains or (fits and config.fit.search != "batch"):
        train.layout(spec.shape, spec.num_slices)
    if prepared.trains and train.init_from and not lineage.resuming:
        checkpoint_folder(train.init_from)  # What the driver can already see to be wrong.
    if fits and config.fit.search and recipe.framework != "jax":
        raise InputError(
            "fit.search compiles each answer, which only JAX workloads allow. Leave it out for a lower bound."
        )
    if recipe.pretrained and (prepared.trains or fits):
        prepared = replace(prepared, pretrained=Pretrained.find(recipe.arguments[recipe.pretrained]))
    if recipe.corpus is not None and (prepared.trains or fits):
        prepared = replace(prepared, corpus=_corpus(config, recipe.corpus, prepared.pretrained, terminal))
    if prepared.trains:
        lineage.look_ahead(prepared.settings, train.steps)
    return prepared


def _corpus(config: Config, wanted: dict[str, Any], model: Pretrained | None, terminal: Terminal) -> Corpus:
    if model:
        require_context(model, int(wanted["seq_len"]))
    corpus = prepare_corpus(
        config.data.path,
        text_field=config.data.text_field,
        min_tokens=int(wanted["seq_len"]) + 1,
        cache_dir=config.data.cache_dir,
        tokenizer=PretrainedTokenizer(model) if model else None,
        progress=bytes_progress(terminal, "Preparing the corpus"),
    )
    terminal.end_progress()
    check_deliverable(corpus, ship=config.cluster == "emulate")
    return corpus
