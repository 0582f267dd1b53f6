"""Training one perturbation for all pairs (Schrodi et al. 2022, section 10)."""

from dataclasses import replace

from torch import Tensor

from flowsiege.attacks.dataset_training import create_universal_training, extract_perturbation
from flowsiege.commands.perturb.attacker import create_objective
from flowsiege.commands.shared.training_runs import describe_loss, train_with_checkpoints
from flowsiege.config.perturbations import PerturbConfig
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.evaluation.setup import Components, EvaluationSetup
from flowsiege.io.perturbations import encode_perturbation_file
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart


def create_universal_sampler(
    config: PerturbConfig, components: Components, training_set: TransformedDataset, size: tuple[int, int]
) -> RandomCropSampler:
    """Return the crops of `training_set`, of the evaluated `size`, for `config` and its `components`."""
    sampler = RandomCropSampler(
        training_set,
        size,
        seed=config.seed,
        is_centered=components.mask is not None,
        keeps_ground_truth=config.against == "truth" or components.loss is not None,
    )
    if (
        config.against == "truth"
        and not components.loss
        and sampler.sample_pair("training", 0, 0).truth is None
    ):
        note = "The training pairs have no ground truth, so --against truth uses the clean prediction."
        sampler.pairs = replace(training_set, pairs=training_set.pairs.add_notes(note))
    return sampler


def train_universal_perturbation(
    run: RunDirectory,
    config: PerturbConfig,
    setup: EvaluationSetup,
    sampler: RandomCropSampler,
    epsilon: float,
) -> tuple[Tensor, ResultPart]:
    """Train and store a perturbation, and return its (2,3,H,W) values with what the training recorded.

    Args:
        run: Keeps the checkpoint and the file.
        config: With its defaults resolved.
        setup: What `config` names.
        sampler: From `create_universal_sampler`.
        epsilon: The bound, on the scale of [0,1].
    """
    training = create_universal_training(
        setup.targets[0].model,
        create_objective(config, setup.components),
        sampler,
        setup.device,
        epsilon=epsilon,
        steps=config.steps or 0,
        step_size=config.step_size,
        norm=config.norm or "linf",
        frames=config.frames,
        frame_transforms=setup.components.frame_transforms,
    )
    name, quantity = (
        f"universal perturbation of {epsilon:.4g}",
        describe_loss(setup.components.loss or config.loss),
    )
    recorded = train_with_checkpoints(
        run, training, f"universal-{epsilon}", name, quantity, quiet=config.quiet
    )
    perturbation, file = extract_perturbation(training), f"perturbations/{epsilon:.6g}.npy"
    run.write_artifact(f"perturbation/{epsilon:.6g}", file, encode_perturbation_file(perturbation))
    return perturbation, recorded + ResultPart(summary={"perturbation": file})
