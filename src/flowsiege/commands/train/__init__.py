"""`flowsiege train`: from scratch or from weights, also adversarially, in one process or under torchrun."""

import copy
from dataclasses import replace
from typing import Any

import torch

from flowsiege._utils.devices import keep_freed_memory
from flowsiege._utils.memory import create_placeholder_frames, report_allocation_failures
from flowsiege._utils.seeding import seed_torch
from flowsiege._utils.torch_modes import use_default_modes
from flowsiege.commands.base import Command
from flowsiege.commands.shared.execution import execute_run
from flowsiege.commands.shared.setup import open_setup
from flowsiege.commands.train.data import open_training_sets
from flowsiege.commands.train.evaluation import evaluate_training
from flowsiege.commands.train.findings import build_train_findings, create_robustness_chart
from flowsiege.commands.train.loop import TrainingLoop
from flowsiege.commands.train.stages import list_crop_sizes, resolve_stages
from flowsiege.config.fields import is_plain
from flowsiege.config.training import Stage, TrainConfig
from flowsiege.datasets.discovery import open_data
from flowsiege.diagnostics.attack_plan import AttackPlan, check_input_size
from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.models.base import FlowModel
from flowsiege.models.flownetc import FlowNetC
from flowsiege.models.foreign import Foreign, as_flow_model
from flowsiege.models.loading import create_untrained_model, load_model
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Result
from flowsiege.training.adversary import TRAINING_ATTACKS
from flowsiege.training.distributed import join_process_group
from flowsiege.transforms.poses import check_patch_size


@report_allocation_failures()
@use_default_modes()
def run_train(config: TrainConfig) -> Result | None:
    """Train and evaluate the network of `config`. Only rank 0 writes the directory and returns the result."""
    _check_attack(config)  # before any weights are downloaded
    keep_freed_memory()
    has_python_objects = not is_plain([config.model, *config.metrics])
    with join_process_group(config.device) as context:
        config = _open_data_objects(config).model_copy(update={"quiet": config.quiet or context.rank > 0})
        with seed_torch(config.seed):
            start, weights = _load_initial_network(config)
            config = resolve_training_config(config.model_copy(update={"weights": weights}), start)
            stages = resolve_stages(config)
            _check_crop_sizes(config, stages, start, context.device)
            loop = TrainingLoop(config, stages, open_training_sets(config, stages), start, context)
        loaded = {"model": start.requires_grad_(False), "weights": None, "device": str(context.device)}
        with open_setup(config.model_copy(update=loaded)) as setup:
            first_pair = loop.data.evaluation_set.read(0).to(context.device)
            for size in {size for stage in stages for size in list_crop_sizes(stage)}:
                check_input_size(start, first_pair, size)
            if context.rank > 0:
                loop.run_worker_rank()
                return None
            try:
                return _execute_training(
                    config, replace(setup, has_python_objects=has_python_objects), stages, loop
                )
            finally:
                loop.release_worker_ranks()


def resolve_training_config(config: TrainConfig, start: FlowModel) -> TrainConfig:
    """Return `config` with the full name and the recipe of its initial network `start`."""
    _check_attack(config)
    if not list(start.parameters()):
        raise InputError(f"{start.name} has no weights to train. Give another --model.")
    supports_quick = isinstance(start, FlowNetC) and config.from_scratch
    if config.recipe == "quick" and not supports_quick:
        raise InputError("The quick recipe trains the FlowNetC family from scratch. Leave out --recipe.")
    default_recipe = "quick" if supports_quick and "compact" in start.name else "standard"
    return config.model_copy(update={"model": start.name, "recipe": config.recipe or default_recipe})


def _check_attack(config: TrainConfig) -> None:
    if config.attack is not None and config.attack not in TRAINING_ATTACKS:
        raise create_unknown_name_error("attack", config.attack, TRAINING_ATTACKS)


def _open_data_objects(config: TrainConfig) -> TrainConfig:
    """Return `config` with `Pairs` in place of each dataset that is not a path."""

    def open_object(data: Any) -> Any:
        return data if is_plain(data) else open_data(data)

    update = {"data": open_object(config.data), "train_data": list(map(open_object, config.train_data))}
    return config.model_copy(update=update)


def _load_initial_network(config: TrainConfig) -> tuple[FlowModel, str | None]:
    """Return the network, and the value of `weights` that describes it."""
    if not isinstance(vars(config)["model"], str):
        if config.weights:
            raise InputError("weights must be None when model is an nn.Module.")
        return as_flow_model(copy.deepcopy(vars(config)["model"])), "its own"
    if config.from_scratch:
        return create_untrained_model(config.model), "random"
    return load_model(config.model, config.weights, quiet=config.quiet), config.weights


def _get_patch_size(config: TrainConfig) -> tuple[int, int]:
    return (config.size, config.size) if config.attack == "patch" else (0, 0)


def _check_crop_sizes(
    config: TrainConfig, stages: list[Stage], start: FlowModel, device: torch.device
) -> None:
    """Raise InputError if a crop is smaller than the patch, or if a batch exceeds the memory."""
    for stage in stages:
        for size in list_crop_sizes(stage):
            check_patch_size(_get_patch_size(config), size)
            frames = create_placeholder_frames(size, device).expand(stage.batch_size, -1, -1, -1)
            start.check_input(frames, gradient=True)


def _execute_training(
    config: TrainConfig, setup: EvaluationSetup, stages: list[Stage], loop: TrainingLoop
) -> Result:
    start, data = setup.network, loop.data

    def train_and_evaluate(run: RunDirectory) -> ResultPart:
        recorded = loop.run_main_rank(run)
        run.write_artifact("weights", "weights.safetensors", loop.encode_weights_file())
        trained = copy.deepcopy(start)
        module = trained.module if isinstance(trained, Foreign) else trained
        module.load_state_dict(loop.trainer.export_weights())
        networks = {"after": trained} if config.from_scratch else {"before": start, "after": trained}
        return recorded + evaluate_training(run, config, setup, networks, data, stages[-1])

    def analyze_rows(run: RunDirectory, result: Result) -> ResultPart:
        return ResultPart(charts=[create_robustness_chart(result)] if config.attack else [])

    def identify_stage(stage: Stage) -> dict[str, Any]:
        fingerprints = [dataset.pairs.compute_fingerprint() for dataset in data.get_datasets(stage)]
        return stage.model_dump(mode="json") | {"data": fingerprints}

    return execute_run(
        config,
        setup,
        data.evaluation_set,
        train_and_evaluate,
        analyze_rows,
        patch_size=_get_patch_size(config),
        inputs={"stages": list(map(identify_stage, stages)), "processes": loop.context.world_size},
        attack=AttackPlan(start) if config.attack else None,
    )


COMMAND = Command(TrainConfig, run_train, build_train_findings)
