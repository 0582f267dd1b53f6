"""The inputs of jobs, validated and identified by content. Each distinct input is read once."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from flowsiege._utils.seeding import seed_torch
from flowsiege.commands.shared.components import load_components
from flowsiege.commands.shared.data import open_evaluation_set, open_training_and_evaluation_sets
from flowsiege.commands.shared.patch_plan import PatchPlan
from flowsiege.commands.shared.setup import split_weights
from flowsiege.commands.train import resolve_training_config
from flowsiege.commands.train.data import open_training_sets
from flowsiege.commands.train.stages import resolve_stages
from flowsiege.commands.tune import require_block_detector
from flowsiege.config.attacks import AttackConfig, PatchTrainingConfig
from flowsiege.config.evaluation import EvaluationConfig
from flowsiege.config.perturbations import PerturbConfig
from flowsiege.config.studies import PatternsConfig, TransferConfig, TuneConfig
from flowsiege.config.training import TrainConfig
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.defenses.registry import load_defense
from flowsiege.diagnostics.components import check_areas
from flowsiege.errors import InputError
from flowsiege.io.perturbations import read_perturbation
from flowsiege.io.training_records import get_training_record
from flowsiege.models.base import FlowModel
from flowsiege.models.loading import create_untrained_model, load_model
from flowsiege.runs.cache_key import hash_json
from flowsiege.runs.identity.modules import ModuleIdentity, combine_identities, identify_module
from flowsiege.runs.identity.tensors import hash_perturbation

CPU = torch.device("cpu")
DATA_OPTIONS = {
    "data",
    "train_data",
    "truth",
    "crop",
    "resize",
    "limit",
    "every",
    "motion",
    "raw_data",
    "mapping",
    "keep_overlap",
    "train_crop",
    "stages",
    "against",
    "loss",
    "per_pair",
    "threat",
    "threats",
    "position",
    "shift",
}
PLAN_RESOLVED_OPTIONS = {"size", "steps", "recipe", "train_crop"}
PLAN_INPUT_OPTIONS = PLAN_RESOLVED_OPTIONS | {"seeds", "rates", "shape", "mask", "region", "target"}
STAGE_OPTIONS = ("steps", "batch_size", "rate", "weight_decay", "train_crop", "final_crop")
# Frequent grid axes that `load_components` does not read.
NON_COMPONENT_OPTIONS = {"seed", "model", "weights", "defense", "defenses", "steps", "epsilon"}

Value = TypeVar("Value")


@dataclass(frozen=True)
class JobData:
    """The datasets of a job.

    Attributes:
        evaluation_set: The evaluated pairs.
        frame_size: Height and width of the first of them.
        training_sets: Those of all stages; empty if the job trains nothing.
        fingerprint: Of `evaluation_set`.
        training_fingerprints: Of `training_sets`, by stage.
    """

    evaluation_set: TransformedDataset
    frame_size: tuple[int, int]
    training_sets: list[TransformedDataset]
    fingerprint: str
    training_fingerprints: list[list[str]]


@dataclass(frozen=True)
class ComponentSummary:
    """What planning keeps of a job's `Components`.

    Attributes:
        hashes: Their entries of the cache key.
        patch_size: Height and width of the patch that is trained or evaluated; (0, 0) without one.
        record_hash: Of the training record of an evaluated patch; empty without one.
    """

    hashes: dict[str, str]
    patch_size: tuple[int, int]
    record_hash: str


@dataclass(frozen=True)
class _NetworkSummary:
    name: str
    identity: ModuleIdentity
    record_hash: str
    has_gradient: bool


def is_training(config: EvaluationConfig) -> bool:
    """Return whether the job of `config` trains a patch, a universal perturbation or weights."""
    if isinstance(config, PerturbConfig):
        return config.attack == "universal" and not config.perturbation
    return isinstance(config, PatchTrainingConfig | TrainConfig) and not getattr(config, "patch", None)


@dataclass
class Inventory:
    """A cache of the inputs that configs name; `quiet` hides the messages of loading them.

    In all methods, `pending` holds the options whose files an earlier job will write. Those are not read.
    """

    quiet: bool
    _cache: dict[str, Any] = field(default_factory=dict)

    def call_cached(self, function: Callable[..., Value], *arguments: Any, key: Any = None) -> Value:
        """Return `function` of `arguments`, computed once for each `key`, which defaults to the arguments."""
        cache_key = repr((function.__name__, arguments if key is None else key))
        if cache_key not in self._cache:
            self._cache[cache_key] = function(*arguments)
        return self._cache[cache_key]

    def open_datasets(self, config: EvaluationConfig) -> JobData:
        """Return the datasets of `config`; equal data options give the same object."""
        key = config.command, is_training(config), config.model_dump(include=DATA_OPTIONS)
        return self.call_cached(_open_datasets, config, key=key)

    def summarize_components(self, config: EvaluationConfig, pending: Collection[str]) -> ComponentSummary:
        """Load and validate the tensors and custom code of `config`, except those in `pending`."""
        frame_size = self.open_datasets(config).frame_size
        config = config.model_copy(update=dict.fromkeys(pending))
        key = config.command, frame_size, config.model_dump(exclude=NON_COMPONENT_OPTIONS)
        return self.call_cached(_summarize_components, config, frame_size, key=key)

    def resolve_defaults(self, config: EvaluationConfig, pending: Collection[str]) -> EvaluationConfig:
        """Return `config` with the defaults that depend on its data and network; weights may be `pending`."""
        update: dict[str, Any] = {}
        if isinstance(config, TrainConfig):
            recipe_key = config.model, config.recipe, config.from_scratch
            update = self.call_cached(_resolve_training_recipe, config, key=recipe_key)
        elif isinstance(config, PatchTrainingConfig) and is_training(config):
            data = self.open_datasets(config)
            has_gradient = bool(config.list_other_models()) or self._get_network(config, pending).has_gradient
            key = id(data), has_gradient, config.model_dump(include=PLAN_INPUT_OPTIONS)
            update = self.call_cached(_resolve_patch_defaults, config, data, has_gradient, key=key)
        return config.model_copy(update=update)

    def identify_inputs(self, config: EvaluationConfig, pending: Collection[str]) -> dict[str, Any]:
        """Return the entries of the cache key for all inputs of `config`, except those in `pending`."""
        networks = [self._get_network(config, pending)]
        for model in config.list_other_models():
            networks.append(self.call_cached(_summarize_network, *split_weights(model), self.quiet))
        if isinstance(config, TransferConfig) and len(networks) < 2:
            raise InputError("Give two or more networks as models, each as NAME or NAME@WEIGHTS.")
        defenses: dict[str, ModuleIdentity] = {}
        for defense in config.list_defenses():
            defenses |= self.call_cached(_identify_defense, defense)
        if isinstance(config, TuneConfig):
            require_block_detector(load_defense(config.defense))
        if isinstance(config, PerturbConfig) and config.target == "next":
            self._check_next_pair(config)
        data = self.open_datasets(config)
        components = self.summarize_components(config, pending)
        entries: dict[str, Any] = {
            **combine_identities([*(network.identity for network in networks), *defenses.values()]),
            **components.hashes,
            "model": networks[0].name,
            "models": None,
            "train_models": [network.name for network in networks[1:]],
            "defense": None,
            "defenses": list(defenses),
            "data_fingerprint": data.fingerprint,
            "train_data_fingerprint": data.training_fingerprints,
        }
        record_hashes = [networks[0].record_hash, components.record_hash]  # they decide the diagnostics
        if isinstance(config, PerturbConfig) and config.perturbation and "perturbation" not in pending:
            entries["perturbation_sha256"], record_hash = self.call_cached(
                _identify_perturbation, config.perturbation
            )
            record_hashes.append(record_hash)
        entries["training_records"] = [record_hash for record_hash in record_hashes if record_hash]
        if isinstance(config, TrainConfig):
            entries |= dict.fromkeys(STAGE_OPTIONS)
            entries["stages"] = [stage.model_dump(exclude={"data"}) for stage in resolve_stages(config)]
            entries["from_scratch"] = config.from_scratch
        return entries

    def _check_next_pair(self, config: PerturbConfig) -> None:
        extended = config.model_copy(update={"limit": config.limit and config.limit + 1})
        if config.attack == "universal" or len(self.open_datasets(extended).evaluation_set) < 2:
            raise InputError(
                "--target next needs two or more pairs, and an attack on each. Give a flow file."
            )

    def _get_network(self, config: EvaluationConfig, pending: Collection[str]) -> _NetworkSummary:
        is_untrained = "weights" in pending or (isinstance(config, TrainConfig) and config.from_scratch)
        weights = "" if is_untrained else config.weights
        return self.call_cached(_summarize_network, config.model, weights, self.quiet)


def _summarize_components(config: EvaluationConfig, frame_size: tuple[int, int]) -> ComponentSummary:
    components = load_components(config, CPU)
    check_areas(components, [frame_size])
    patch = components.alpha if components.patch is None else components.patch
    patch_size = (0, 0)
    if patch is not None:
        patch_size = patch.shape[1], patch.shape[2]
    elif isinstance(config, PatternsConfig) or (isinstance(config, TrainConfig) and config.attack == "patch"):
        patch_size = config.size, config.size
    return ComponentSummary(
        components.hashes, patch_size, _hash_record(get_training_record(components.patch))
    )


def _identify_perturbation(path: Path) -> tuple[str, str]:
    """Return the hashes of the perturbation at `path` and of its training record."""
    perturbation = read_perturbation(path)
    return hash_perturbation(perturbation), _hash_record(get_training_record(perturbation))


def _hash_record(record: frozenset[str]) -> str:
    return hash_json(sorted(record)) if record else ""


def _summarize_network(name: str, weights: str | None, quiet: bool) -> _NetworkSummary:
    """An empty `weights` stands for those that do not exist yet."""
    with seed_torch(0):
        network = create_untrained_model(name) if weights == "" else load_model(name, weights, quiet=quiet)
    identity = identify_module(network, is_unused=True)
    if weights == "":
        identity = replace(identity, weights="")
    return _NetworkSummary(network.name, identity, _hash_record(network.trained_on), network.has_gradient)


def _identify_defense(text: str) -> dict[str, ModuleIdentity]:
    defense = load_defense(text)
    return {defense.format_settings(): identify_module(defense, is_unused=True)} if defense else {}


def _resolve_training_recipe(config: TrainConfig) -> dict[str, Any]:
    return {"recipe": resolve_training_config(config, create_untrained_model(config.model)).recipe}


def _resolve_patch_defaults(config: PatchTrainingConfig, data: JobData, has_gradient: bool) -> dict[str, Any]:
    placeholder = FlowModel()  # skips the memory check, which is for the machine that runs the job
    placeholder.has_gradient = has_gradient
    components = load_components(config, CPU)
    plan = PatchPlan(config, components, data.training_sets[0], placeholder, data.evaluation_set.read(0))
    return plan.config.model_dump(include=PLAN_RESOLVED_OPTIONS)


def _open_datasets(config: EvaluationConfig) -> JobData:
    if isinstance(config, TrainConfig):
        stages = resolve_stages(config)
        sets = open_training_sets(config, stages)
        evaluation_set = sets.evaluation_set
        sets_by_stage = [sets.get_datasets(stage) for stage in stages]
    elif is_training(config) and isinstance(config, PatchTrainingConfig | PerturbConfig):
        train_crop = (
            config.scene_size
            if isinstance(config, AttackConfig)
            else getattr(config, "train_crop", config.crop)
        )
        training_set, evaluation_set = open_training_and_evaluation_sets(config, train_crop)
        sets_by_stage = [[training_set]]
    else:
        evaluation_set = open_evaluation_set(config)
        sets_by_stage = []
    return JobData(
        evaluation_set,
        evaluation_set.read(0).size,
        [dataset for datasets in sets_by_stage for dataset in datasets],
        evaluation_set.pairs.compute_fingerprint(),
        [[dataset.pairs.compute_fingerprint() for dataset in datasets] for datasets in sets_by_stage],
    )
