"""Running an attack's resumable training inside a run: progress, checkpoints, curve and cost."""

from typing import Any

from flowsiege._utils.progress import track_progress
from flowsiege.attacks.dataset_training import ThreatTraining
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.diagnostics.samples import convert_data_notes
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.optimization_log import OptimizationLog
from flowsiege.runs.parts import ResultPart
from flowsiege.structures.flow_inputs import FlowFunction


def train_with_checkpoints(
    run: RunDirectory, training: ThreatTraining, checkpoint: str, name: str, quantity: str, *, quiet: bool
) -> ResultPart:
    """Complete a training, from its checkpoint if there is one.

    Args:
        run: Keeps the checkpoint.
        training: Changed in place.
        checkpoint: The name of that checkpoint.
        name: Of what is trained, in a sentence.
        quantity: Of the loss.
        quiet: Whether to hide the progress.
    """
    log = OptimizationLog()
    if stored := run.load_checkpoint(checkpoint):
        training.load_state_dict(stored["training"])
        log = OptimizationLog(**stored["log"])

    def get_checkpoint() -> dict[str, Any]:
        return {"training": training.state_dict(), "log": log.state_dict()}

    with track_progress(
        f"Training the {name}", training.step_count, training.completed_steps, quiet=quiet
    ) as advance:
        for step in training.run_steps():
            log.add_step(step)
            run.save_checkpoint(
                checkpoint, get_checkpoint, now=training.completed_steps == training.step_count
            )
            advance()
    return log.summarize_steps(name, quantity) + describe_training_data(training.sampler)


def describe_training_data(sampler: RandomCropSampler) -> ResultPart:
    """Return the provenance and the notes of what `sampler` has drawn from."""
    description = {"kind": sampler.pairs.pairs.name, "pairs": len(sampler.pairs)}
    return ResultPart(
        provenance={"train_data": description}, diagnostics=convert_data_notes(sampler.list_notes())
    )


def describe_loss(loss: str | FlowFunction) -> str:
    """Return the axis label of a `loss`."""
    return f"{loss} loss" if isinstance(loss, str) else "custom loss"
