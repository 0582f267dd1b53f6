"""Evaluating all pairs, with checkpoints."""

from collections.abc import Callable, Iterable
from typing import Any

import safetensors.torch
import torch

from flowsiege._utils.files import write_bytes
from flowsiege._utils.progress import track_progress
from flowsiege.attacks.objective import Objective
from flowsiege.config.evaluation import EvaluationConfig
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.evaluation.evaluator import Evaluator
from flowsiege.evaluation.setup import Components
from flowsiege.metrics.base import Metric
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.structures.batch import Batch
from flowsiege.structures.records import Sample

SAMPLES_CHECKPOINT = "samples"
DEFAULT_DRAW_COUNT = 4  # of random transforms, in a command without --placements


def create_evaluator(config: EvaluationConfig, components: Components) -> Evaluator:
    """Return the evaluator that `config` and its `components` describe. A custom loss is a metric too."""
    metrics = list(components.metrics)
    if components.loss:
        metrics.append(
            Metric("loss", components.loss, requires=() if components.target is None else ("target",))
        )
    return Evaluator(
        Objective(target=components.target, mask=components.mask),
        metrics,
        counts_patch_area=getattr(config, "patch_area", None) == "scored",
        seed=config.seed,
        draw_count=getattr(config, "placements", DEFAULT_DRAW_COUNT),
        saved=config.save,
    )


def evaluate_pairs(
    run: RunDirectory,
    dataset: TransformedDataset,
    evaluate_pair: Callable[[Batch], Iterable[Sample]],
    device: torch.device,
    *,
    quiet: bool,
    samples_per_pair: int = 1,
    state: dict[str, Any] | None = None,
) -> ResultPart:
    """Collect the samples of every pair, and write the tensors that they hold.

    Args:
        run: Keeps the checkpoints and the tensors.
        dataset: The evaluation set.
        evaluate_pair: Yields the samples of one pair, which is on `device`.
        device: The model's.
        quiet: Whether to hide the progress.
        samples_per_pair: How many of them the progress counts.
        state: What else `evaluate_pair` collects. It is checkpointed with the samples, and restored in place.
    """
    stored = run.load_checkpoint(SAMPLES_CHECKPOINT) or {"pair_count": 0, "samples": [], "state": {}}
    state = {} if state is None else state
    state.update(stored["state"])
    pair_count, encoded = stored["pair_count"], stored["samples"]
    samples = [Sample.model_validate_json(text) for text in encoded]

    def get_checkpoint() -> dict[str, Any]:
        encoded.extend(sample.model_dump_json() for sample in samples[len(encoded) :])
        return {"pair_count": pair_count, "samples": encoded, "state": state}

    total, completed = samples_per_pair * len(dataset), samples_per_pair * pair_count
    with track_progress("Evaluating", total, completed, quiet=quiet) as advance, torch.no_grad():
        for clean in dataset.stream_pairs(pair_count):
            for index, sample in enumerate(evaluate_pair(clean.to(device))):
                _write_tensors(run, sample, f"tensors/{pair_count:06d}/{index:03d}.safetensors")
                samples.append(sample)
                if index + 1 < samples_per_pair:
                    advance()
            pair_count += 1
            run.save_checkpoint(SAMPLES_CHECKPOINT, get_checkpoint, now=pair_count == len(dataset))
            advance()
    return ResultPart(samples=samples)


def _write_tensors(run: RunDirectory, sample: Sample, file: str) -> None:
    if sample.tensors:
        tensors = {
            name: tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in sample.tensors.items()
        }
        write_bytes(run.path / file, safetensors.torch.save(tensors))
        sample.file = file
        sample.tensors.clear()
