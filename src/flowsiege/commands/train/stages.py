"""Resolving the stages of a training run from its options and the presets."""

from typing import Any

from flowsiege._utils.options import split_options
from flowsiege.config.fields import describe_argument, parse_size
from flowsiege.config.training import Stage, TrainConfig
from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.training.stages import TrainingStage


def _create_raft_preset(*values: Any, **overrides: Any) -> dict[str, Any]:
    names = "steps", "batch_size", "rate", "weight_decay", "crop", "smallest_scale", "largest_scale"
    return dict(zip(names, values, strict=True)) | {"frozen_norm": True, "gamma": 0.8} | overrides


PRESETS: dict[str, dict[str, Any]] = {
    "chairs": _create_raft_preset(100_000, 10, 4e-4, 1e-4, "368x496", -0.1, 1.0, frozen_norm=False),
    "things": _create_raft_preset(100_000, 6, 1.25e-4, 1e-4, "400x720", -0.4, 0.8),
    "sintel": _create_raft_preset(100_000, 6, 1.25e-4, 1e-5, "368x768", -0.2, 0.6, gamma=0.85),
    "kitti": _create_raft_preset(50_000, 6, 1e-4, 1e-5, "288x960", -0.2, 0.4, gamma=0.85, flip=False),
    "custom": {},
}
QUICK_DEFAULTS: dict[str, Any] = {
    "steps": 4500,
    "batch_size": 4,
    "rate": 1e-3,
    "weight_decay": 0.05,
    "crop": "256x448",
    "final_crop": "320x896",
}
FINE_TUNING_DEFAULTS: dict[str, Any] = {
    "steps": 2000,
    "batch_size": 2,
    "weight_decay": 1e-4,
    "crop": "256x448",
    "frozen_norm": True,
    "gamma": 0.85,
}


def resolve_stages(config: TrainConfig) -> list[Stage]:
    """Return the stages of `config`. By precedence: a stage's settings, the options, its preset, defaults."""
    options = config.model_dump(include={"steps", "batch_size", "rate", "weight_decay", "final_crop"})
    options |= {"crop": config.train_crop or config.resize, "data": config.train_data}
    options = {name: value for name, value in options.items() if value is not None}
    defaults = _select_defaults(config)
    stages = []
    for text in config.stages or ["custom"]:
        preset, settings = split_options(text)
        if preset not in PRESETS:
            raise create_unknown_name_error("stage", preset, PRESETS)
        stage = Stage.from_values(**defaults | PRESETS[preset] | options | settings)
        if preset != "custom" and not stage.data and config.data is None:
            raise InputError(f"The stage {preset} needs its data, as in {preset}:data=DIRECTORY.")
        stages.append(stage)
    return stages


def _select_defaults(config: TrainConfig) -> dict[str, Any]:
    if config.recipe == "quick":
        has_other_crops = config.train_crop or config.resize or config.stages
        return QUICK_DEFAULTS | ({"final_crop": None} if has_other_crops else {})
    name = describe_argument(config.model).partition(":")[0]
    is_raft = name.startswith("raft")
    if config.from_scratch:
        return PRESETS["chairs"] | ({} if is_raft else {"rate": 1e-4})
    return FINE_TUNING_DEFAULTS | {"rate": 1.25e-4 if is_raft or "compact" in name else 1e-5}


def convert_stage(stage: Stage) -> TrainingStage:
    """Return the hyperparameters of `stage`, as the package `training` takes them."""
    return TrainingStage(
        steps=stage.steps,
        batch_size=stage.batch_size,
        learning_rate=stage.rate,
        weight_decay=stage.weight_decay,
        crop=parse_size(stage.crop),
        final_crop=parse_size(stage.final_crop) if stage.final_crop else None,
        log_scale_range=(stage.smallest_scale, stage.largest_scale),
        gamma=stage.gamma,
        freezes_batch_norm=stage.frozen_norm,
        uses_flips=stage.flip,
    )


def list_crop_sizes(stage: Stage) -> list[tuple[int, int]]:
    """Return the height and width of each crop that `stage` trains on."""
    return [parse_size(crop) for crop in (stage.crop, stage.final_crop) if crop]
