"""The labeled datasets of a training run, which are disjoint from its evaluation set."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from flowsiege.commands.shared.data import are_equal, open_evaluation_set
from flowsiege.config.training import Stage, TrainConfig
from flowsiege.datasets import splits
from flowsiege.datasets.discovery import open_data
from flowsiege.datasets.layouts.benchmarks import add_backward_pairs
from flowsiege.datasets.pairs import FilePairs, Pairs
from flowsiege.datasets.signatures import encode_record
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.errors import InputError
from flowsiege.training.batches import PairSampler

VALIDATION_DIVISOR = 5  # without a published split, the first fifth of --data is validated on


@dataclass
class TrainingSets:
    """The datasets of all stages.

    Attributes:
        evaluation_set: The pairs to validate and evaluate on.
        sets: The training sets, by path or object id. None is the training split of `--data`.
        unreadable: Collects a message for each damaged pair that was skipped.
    """

    evaluation_set: TransformedDataset
    sets: dict[Hashable, TransformedDataset]
    unreadable: set[str] = field(default_factory=set)

    def get_datasets(self, stage: Stage) -> list[TransformedDataset]:
        """Return the training sets of `stage`; none if it trains on generated scenes."""
        if stage.data:
            return [self.sets[_get_key(source)] for source in stage.data]
        return [self.sets[None]] if None in self.sets else []

    def list_samplers(self, stage: Stage) -> list[PairSampler]:
        """Return a sampler of random pairs for each training set of `stage`."""
        return [
            partial(dataset.sample_pair, unreadable=self.unreadable) for dataset in self.get_datasets(stage)
        ]

    def build_training_record(self) -> frozenset[str]:
        """Return the record of the frames of all training sets."""
        return encode_record(
            signature
            for dataset in self.sets.values()
            for signature in dataset.identifier.collect_signatures()
        )


def open_training_sets(config: TrainConfig, stages: list[Stage]) -> TrainingSets:
    """Return the datasets that `config` and its `stages` name or hold."""
    sources: dict[Hashable, Any] = {_get_key(source): source for stage in stages for source in stage.data}
    if config.data is not None and not all(stage.data for stage in stages):
        sources[None] = config.data
    evaluation_set = open_evaluation_set(config)
    training_pairs = {key: _open_labeled_pairs(source, config) for key, source in sources.items()}
    if config.data is not None:
        evaluated = _open_labeled_pairs(config.data, config, training=False)
        if shared_keys := [key for key, pairs in training_pairs.items() if are_equal(pairs, evaluated)]:
            limit = config.limit or max(1, len(evaluated) // VALIDATION_DIVISOR // config.every)
            remainder, evaluated = splits.split_dataset(evaluated, limit, config.every, quiet=config.quiet)
            training_pairs |= dict.fromkeys(shared_keys, remainder)
        else:
            stop = config.limit * config.every if config.limit else None
            evaluated = evaluated.select_pairs(slice(0, stop, config.every))
        evaluation_set = TransformedDataset(evaluated, config.crop_size, config.resize_size)
    sets = {}
    for key, pairs in training_pairs.items():
        # The weights record every pair, so all are decoded in any case.
        disjoint = splits.exclude_overlap(pairs, evaluation_set.pairs, decode_all=True, quiet=config.quiet)
        if not len(disjoint):
            raise InputError(
                f"Every pair of {_describe_source(sources[key])} shares a frame with those validated on. "
                "Give other pairs as --train-data."
            )
        sets[key] = TransformedDataset(
            add_backward_pairs(disjoint), config.crop_size, config.resize_size, uncropped=True
        )
    return TrainingSets(evaluation_set, sets)


def _get_key(source: Any) -> Hashable:
    return source if isinstance(source, Path) else id(source)


def _describe_source(source: Any) -> str:
    return str(source) if isinstance(source, Path) else "the given dataset"


def _open_labeled_pairs(source: Any, config: TrainConfig, *, training: bool = True) -> Pairs:
    """Files without ground truth are excluded. In any other dataset, every pair must have it."""
    pairs = open_data(source, config.truth, training=training)
    advice = "which training needs. Give a labeled dataset."
    if isinstance(pairs, FilePairs):
        pairs = FilePairs(pairs.name, [pair for pair in pairs.items if pair.truth], notes=pairs.notes)
    else:
        for index in pairs.checked_indices:
            if pairs.read(index).truth is None:
                raise InputError(f"Pair {index} of {_describe_source(source)} has no ground truth, {advice}")
    if not len(pairs):
        raise InputError(f"No pair of {_describe_source(source)} has ground truth, {advice}")
    return pairs
