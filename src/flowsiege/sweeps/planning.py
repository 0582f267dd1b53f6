"""From cells to jobs, each keyed by all that decides its result."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowsiege.commands.base import get_command
from flowsiege.config.attacks import AttackConfig
from flowsiege.config.evaluation import EvaluationConfig
from flowsiege.config.training import TrainConfig
from flowsiege.datasets import splits
from flowsiege.errors import InputError
from flowsiege.runs.cache_key import CacheKey, build_cache_key, hash_json
from flowsiege.runs.comparison import JobRecord, Source
from flowsiege.runs.tables import format_setting
from flowsiege.sweeps.grids import Cell
from flowsiege.sweeps.inventory import Inventory, JobData, is_training
from flowsiege.sweeps.jobs import Job
from flowsiege.transforms.poses import check_patch_size

KEY_LENGTH = 12
PENDING_FILE = "to be made"  # the value of an option whose file an earlier job will write
# A command that is not listed is never split.
PAIRS_PER_SHARD = {"evaluate": 200, "corrupt": 50, "perturb": 50, "tune": 50, "locate": 25, "patterns": 10}


@dataclass(frozen=True)
class PlannedCell:
    """A cell with the inputs of its job.

    Attributes:
        record: Its entry in the comparison.
        config: With its defaults resolved.
        data: Its datasets.
        patch_size: Height and width of its patch; (0, 0) without one.
    """

    record: JobRecord
    config: EvaluationConfig
    data: JobData
    patch_size: tuple[int, int]


class Plan:
    """The jobs of a sweep. Relative paths start in the working directory.

    Args:
        out: The sweep's directory.
        threads: The thread count of each job.
        quiet: Whether to hide the messages of loading inputs.

    Attributes:
        cells: In the order of their addition.
        jobs: By key, each after its dependencies.
        notes: Its keys are the distinct messages for the comparison.
    """

    def __init__(self, out: Path, threads: int, *, quiet: bool):
        self.out = out
        self.threads = threads
        self.inventory = Inventory(quiet)
        self.cells: list[PlannedCell] = []
        self.jobs: dict[str, Job] = {}
        self.notes: dict[str, None] = {}

    def add_cell(self, cell: Cell) -> None:
        """Validate `cell`, and add its job unless an earlier cell has the same key."""
        try:
            self._plan_cell(cell)
        except InputError as error:
            labels = "".join(f", {name}={format_setting(value)}" for name, value in cell.labels.items())
            raise InputError(f"In the step {cell.step}{labels}: {error}") from None

    def _plan_cell(self, cell: Cell) -> None:
        sources = {option: self.cells[index] for option, index in cell.sources.items()}
        config = self._resolve_config(cell, sources)
        data = self.inventory.open_datasets(config)
        cache_key = build_cache_key(config, self.inventory.identify_inputs(config, sources))
        components = self.inventory.summarize_components(config, sources)
        patch_size = sources["patch"].patch_size if "patch" in sources else components.patch_size
        check_patch_size(patch_size, data.frame_size)

        source_keys = {option: source.record.key for option, source in sources.items()}
        source_families = {option: source.record.family for option, source in sources.items()}
        record = JobRecord(
            key=_compute_key(cache_key, source_keys),
            step=cell.step,
            command=cell.command,
            labels=cell.labels,
            family=_compute_key(cache_key | {"seed": 0}, source_families),
            sources={option: Source.from_job(source.record) for option, source in sources.items()},
        )
        self.cells.append(PlannedCell(record, config, data, patch_size))
        if record.key not in self.jobs:
            planned_inputs = _select_file_hashes(config, cache_key, components.hashes)
            job = Job(
                key=record.key,
                command=cell.command,
                settings=cell.settings | {"limit": config.limit, "planned_inputs": planned_inputs},
                sweep_directory=self.out,
                working_directory=Path.cwd(),
                sources=source_keys,
                threads=self.threads,
            )
            self._add_job(job, _count_shards(config, cell.split, len(data.evaluation_set)))

    def _resolve_config(self, cell: Cell, sources: dict[str, PlannedCell]) -> EvaluationConfig:
        command = get_command(cell.command)
        settings = cell.settings | dict.fromkeys(sources, PENDING_FILE)
        config = command.resolve_config(command.config_type.from_values(**settings))
        for option, source in sources.items():
            if not is_training(source.config) or _lacks_patch_file(source.config):
                raise InputError(f"The step {source.record.step} trains no {option}.")
            config = self._exclude_training_pairs(source, config, cell.step)
        return self.inventory.resolve_defaults(config, sources)

    def _exclude_training_pairs(
        self, source: PlannedCell, config: EvaluationConfig, step: str
    ) -> EvaluationConfig:
        """If `source` trains on the later pairs of the same data, limit `config` to the earlier ones."""
        if not self._has_overlap(source, config):
            return config
        pair_count = (len(source.data.evaluation_set) - 1) * source.config.every // config.every + 1
        config = config.model_copy(update={"limit": min(config.limit or pair_count, pair_count)})
        source_step = source.record.step
        if config.data != source.config.data or self._has_overlap(source, config):
            raise InputError(f"It would be evaluated on pairs that {source_step} trains on. Give other data.")
        self.notes[f"{step} evaluates {config.limit} pair(s), since {source_step} trains on later ones."] = (
            None
        )
        return config

    def _has_overlap(self, source: PlannedCell, config: EvaluationConfig) -> bool:
        data = self.inventory.open_datasets(config)
        return self.inventory.call_cached(_detect_overlap, source.data, data, key=(id(source.data), id(data)))

    def _add_job(self, job: Job, shard_count: int) -> None:
        if shard_count > 1 and not job.is_done:
            # The merging job verifies the data, of which a shard reads only some pairs.
            planned_inputs = dict(job.settings["planned_inputs"])
            del planned_inputs["data_fingerprint"]
            for index in range(shard_count):
                key = f"{job.key}-{index + 1}of{shard_count}"
                settings = job.settings | {"shard": (index, shard_count), "planned_inputs": planned_inputs}
                self.jobs[key] = job.model_copy(update={"key": key, "settings": settings, "shards": []})
                job.shards.append(key)
        self.jobs[job.key] = job


def _lacks_patch_file(config: EvaluationConfig) -> bool:
    return isinstance(config, AttackConfig) and (config.per_pair or not config.list_patch_threats())


def _select_file_hashes(
    config: EvaluationConfig, cache_key: CacheKey, component_hashes: dict[str, str]
) -> dict[str, str]:
    """Return the entries of `cache_key` that depend on files alone, and so are equal on every node."""
    # components_sha256 also covers computed values, which may differ between processors.
    names = [
        "data_fingerprint",
        "perturbation_sha256",
        *sorted(component_hashes.keys() - {"components_sha256"}),
    ]
    hashes = {name: cache_key.get(name) for name in names}
    if not isinstance(config, TrainConfig):
        hashes["source_sha256"] = cache_key.get("source_sha256")
        if config.weights not in (None, "random"):
            hashes["weights_sha256"] = cache_key["weights_sha256"]
        if training_fingerprints := cache_key["train_data_fingerprint"]:
            hashes["train_data_fingerprint"] = training_fingerprints[0][0]
    return {name: value for name, value in hashes.items() if value}


def _compute_key(*values: Any) -> str:
    return hash_json(values)[:KEY_LENGTH]


def _detect_overlap(source: JobData, data: JobData) -> bool:
    return any(
        len(splits.exclude_overlap(training_set.pairs, data.evaluation_set.pairs)) < len(training_set)
        for training_set in source.training_sets
    )


def _count_shards(config: EvaluationConfig, split: int | None, pair_count: int) -> int:
    needs_next_pair = getattr(config, "target", None) == "next"
    # Saved tensors would stay in the shards' directories.
    if config.command not in PAIRS_PER_SHARD or is_training(config) or needs_next_pair or config.save:
        return 1
    return math.ceil(pair_count / (split or PAIRS_PER_SHARD[config.command]))
