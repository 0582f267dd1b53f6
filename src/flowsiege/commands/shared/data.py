"""The pairs that a config asks for: the evaluation set and the training set."""

from pathlib import Path

from flowsiege.attacks.losses import is_custom_loss
from flowsiege.config.evaluation import EvaluationConfig, MotionConfig, TrainingDataConfig
from flowsiege.config.fields import parse_size
from flowsiege.datasets import splits
from flowsiege.datasets.cameras import attach_cameras
from flowsiege.datasets.discovery import open_data
from flowsiege.datasets.pairs import Pairs
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.errors import InputError


def open_evaluation_set(config: EvaluationConfig) -> TransformedDataset:
    """Return the pairs that `config` evaluates on."""
    if config.data is None:
        pairs = splits.create_evaluation_scenes(
            (config.limit or config.scene_count) * config.every, config.crop_size
        )
    else:
        pairs = open_data(config.data, config.truth)
    if config.truth == "noc" and not pairs.name.startswith("KITTI 201"):
        raise InputError(f"--truth noc is for KITTI 2012 and 2015, not {pairs.name}. Leave it out.")
    if isinstance(config, MotionConfig) and config.motion == "realistic":
        pairs = attach_cameras(pairs, config.raw_data, config.mapping)
    pairs = pairs.select_pairs(slice(0, config.limit and config.limit * config.every, config.every))
    if config.shard:
        index, count = config.shard
        pairs = pairs.select_pairs(slice(len(pairs) * index // count, len(pairs) * (index + 1) // count))
    return TransformedDataset(pairs, config.crop_size, config.resize_size)


def open_training_and_evaluation_sets(
    config: TrainingDataConfig, train_crop: str | None
) -> tuple[TransformedDataset, TransformedDataset]:
    """Return disjoint sets. The training pairs have the evaluated ones' scale, which an attack must work at.

    Args:
        config: Names the data.
        train_crop: The size, as HxW, that generated training scenes must hold.
    """
    if getattr(config, "per_pair", False):  # each pair is its own training set
        evaluation_set = open_evaluation_set(config)
        return evaluation_set, evaluation_set
    pairs = splits.create_training_scenes(
        parse_size(train_crop) if train_crop and not config.resize else None
    )
    if config.data and (config.train_data is None or _is_same_dataset(config.data, config.train_data)):
        whole = open_evaluation_set(config.model_copy(update={"limit": None, "every": 1})).pairs
        rest, held_out = splits.split_dataset(whole, config.limit, config.every, quiet=config.quiet)
        evaluation_set = TransformedDataset(held_out, config.crop_size, config.resize_size)
        note = "The data has too few pairs to split, so the attack is trained on generated scenes."
        pairs = rest or pairs.add_notes(*rest.notes, f"{note} Give --train-data for a stronger one.")
    else:
        evaluation_set = open_evaluation_set(config)
        if config.train_data:
            truth = config.truth if _needs_ground_truth(config) else None
            pairs = open_data(config.train_data, truth, training=True)
            if not config.keep_overlap:
                pairs = splits.exclude_kitti2015_drives(pairs)
            pairs = splits.exclude_overlap(pairs, evaluation_set.pairs, quiet=config.quiet)
    if not len(pairs):
        raise InputError(
            "Every pair of --train-data is also evaluated. Give other frames, or leave out --train-data "
            "to have --data split."
        )
    return TransformedDataset(pairs, config.crop_size, config.resize_size, uncropped=True), evaluation_set


def are_equal(first: Pairs, second: Pairs) -> bool:
    """Return whether `first` and `second` have the same pairs; they are hashed only if the counts agree."""
    return len(first) == len(second) and first.compute_fingerprint() == second.compute_fingerprint()


def _is_same_dataset(data: Path | Pairs, train_data: Path | Pairs) -> bool:
    """One root gives different pairs for the two where its dataset has a published split."""
    if isinstance(data, Path) and isinstance(train_data, Path) and data.resolve() != train_data.resolve():
        return False
    return are_equal(open_data(data), open_data(train_data, training=True))


def _needs_ground_truth(config: TrainingDataConfig) -> bool:
    return is_custom_loss(getattr(config, "loss", None)) or getattr(config, "against", None) == "truth"
