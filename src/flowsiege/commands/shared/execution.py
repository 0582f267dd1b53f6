"""What every run does around its own work: claim a directory, resume, assemble and store the result."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from flowsiege._utils.devices import keep_freed_memory
from flowsiege._utils.messages import format_message
from flowsiege._utils.progress import log_message
from flowsiege.commands.base import build_findings
from flowsiege.commands.shared.samples import SAMPLES_CHECKPOINT
from flowsiege.config.evaluation import EvaluationConfig
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.diagnostics.attack_plan import AttackPlan
from flowsiege.diagnostics.components import check_areas
from flowsiege.diagnostics.models import check_models
from flowsiege.diagnostics.overlap import check_training_overlap
from flowsiege.diagnostics.samples import convert_data_notes, diagnose_samples
from flowsiege.errors import InputError
from flowsiege.evaluation.aggregation import aggregate_samples
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.io.training_records import get_training_record
from flowsiege.runs.cache_key import build_cache_key, find_difference, hash_json
from flowsiege.runs.directory import RunDirectory, open_run
from flowsiege.runs.identity.setup import identify_setup
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Result, load_result
from flowsiege.transforms.poses import check_patch_size

Measure = Callable[[RunDirectory], ResultPart]  # returns the samples, and what training recorded
Analyze = Callable[[RunDirectory, Result], ResultPart]  # gets a result with rows; returns figures and summary


def execute_run(
    config: EvaluationConfig,
    setup: EvaluationSetup,
    dataset: TransformedDataset,
    measure: Measure,
    analyze: Analyze | None = None,
    *,
    patch_size: Sequence[int] | None = None,
    inputs: dict[str, Any] | None = None,
    perturbation: Tensor | None = None,
    attack: AttackPlan | None = None,
) -> Result:
    """Check what can be checked at once, then do the work, unless the directory holds the finished result.

    Args:
        config: With its defaults resolved.
        setup: What `config` names.
        dataset: The evaluation set.
        measure: Trains and evaluates.
        analyze: Makes the figures. Its charts come first.
        patch_size: Height and width of the patches to come. Default: those of the patch in `setup`.
        inputs: Entries of the cache key for what `config` names and `setup` does not hold.
        perturbation: A saved one that is evaluated.
        attack: The optimization that `measure` does, if any.
    """
    components = setup.components
    patch_size = patch_size if components.patch is None else components.patch.shape[1:]
    # One clean pass is too cheap to read everything twice for.
    if patch_size or config.command != "evaluate" or components.mask is not None:
        frame_sizes = dataset.read_sizes(quiet=config.quiet)
        check_areas(components, frame_sizes)
        for frame_size in frame_sizes:
            check_patch_size(patch_size or (0, 0), frame_size)
    first_pair = dataset.read(0).to(setup.device)
    diagnostics = check_models(setup, first_pair, quiet=config.quiet, attack=attack)
    records = {
        "network": setup.network.trained_on,
        "patch": get_training_record(components.patch),
        "perturbation": get_training_record(perturbation),
    }
    dataset.identifier.is_needed = any(records.values())
    inputs = identify_setup(setup, first_pair, attack) | (inputs or {})
    inputs["data_fingerprint"] = dataset.pairs.compute_fingerprint()
    if any(records.values()):  # equal pixels or weights with another record get other diagnostics
        inputs["training_records_sha256"] = hash_json([sorted(record) for record in records.values()])
    key = build_cache_key(config, inputs)
    if difference := find_difference(
        config.planned_inputs, {name: key.get(name) for name in config.planned_inputs}
    ):
        raise InputError(f"After the sweep was planned, {difference}. Run the sweep again.")
    keep_freed_memory()
    with open_run(config.out, key, reuses_finished=not setup.has_python_objects) as run:
        if stored := _resume_run(run, config, setup):
            return stored
        provenance = {name: key[name] for name in ("methods", *inputs)} | _describe_environment(setup.device)
        provenance["data"] = {"kind": dataset.pairs.name, "pairs": len(dataset)}
        part = ResultPart(diagnostics=diagnostics, provenance=provenance) + measure(run)
        if analyze:
            with torch.no_grad():
                analysis = analyze(run, _assemble_result(config, setup, run, part))
            part = replace(part + analysis, charts=analysis.charts + part.charts)
        part += ResultPart(
            diagnostics=[
                *check_training_overlap(dataset, records, quiet=config.quiet),
                *diagnose_samples(part.samples, components.metrics),
                *convert_data_notes(dataset.pairs.notes),
            ]
        )
        result = _assemble_result(config, setup, run, part)
        result.findings = build_findings(result)
        result.write_json()
        if not config.shard:  # a shard's checkpoints are what the whole run resumes from
            run.drop_checkpoints()
        return result


def _resume_run(run: RunDirectory, config: EvaluationConfig, setup: EvaluationSetup) -> Result | None:
    """Return the finished result in `run`, or prepare to continue from its checkpoints."""
    if (run.path / "result.json").exists():
        if setup.components.has_python_attacks:
            raise InputError(
                f"{run.path} holds a finished run, and nothing can verify that its attack functions were "
                "these. Nothing was changed; open it with load_result, or give another --out."
            )
        log_message(f"Reusing the stored result in {run.path}: this run is finished already.", quiet=False)
        return load_result(run.path)
    if (run.path / "checkpoints").exists():
        log_message(f"Resuming the run in {run.path} from its checkpoints.", quiet=config.quiet)
    if setup.components.has_python_attacks:
        run.drop_checkpoint(SAMPLES_CHECKPOINT)
    run.shard_directories = config.shard_directories
    return None


def _assemble_result(
    config: EvaluationConfig, setup: EvaluationSetup, run: RunDirectory, part: ResultPart
) -> Result:
    metrics = setup.components.metrics
    descriptions = {m.name: {"unit": m.unit, "higher_is_better": m.higher_is_better} for m in metrics}
    distinct = {diagnostic.message: diagnostic for diagnostic in part.diagnostics}
    return Result(
        command=config.command,
        spec=config.model_dump(mode="json") | {"out": str(run.path), "device": str(setup.device)},
        provenance=part.provenance,
        rows=aggregate_samples(part.samples, metrics),
        samples=part.samples,
        curves=part.curves,
        charts=part.charts,
        summary=part.summary | ({"metrics": descriptions} if metrics else {}),
        artifacts=run.artifacts,
        example=part.example,
        diagnostics=[replace(item, message=format_message(message)) for message, item in distinct.items()],
        cost=part.cost.model_copy(update={"seconds": run.seconds}),
        folder=run.path,
    )


def _describe_environment(device: torch.device) -> dict[str, Any]:
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "flowsiege": version("flowsiege"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "opencv": cv2.__version__,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "threads": torch.get_num_threads(),
    }
