"""Evaluating a trained network: clean and, after adversarial training, under new attacks.

The protocol is that of Schrodi et al. 2022, figure 15.
"""

from collections.abc import Iterator, Mapping

from flowsiege.backends.base import CachedForward
from flowsiege.backends.dispatch import cache_forward
from flowsiege.commands.shared.patch_plan import PatchPlan
from flowsiege.commands.shared.patch_request import PatchRequest
from flowsiege.commands.shared.patch_training import PatchTrainer
from flowsiege.commands.shared.placement import place_patches
from flowsiege.commands.shared.samples import create_evaluator, evaluate_pairs
from flowsiege.commands.shared.tensor_options import load_tensor_options
from flowsiege.commands.train.data import TrainingSets
from flowsiege.config.attacks import PatchConfig
from flowsiege.config.training import Stage, TrainConfig
from flowsiege.datasets import splits
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.evaluation.conditions import Attacks
from flowsiege.evaluation.controls import create_noise_patch, sample_bounded_noise
from flowsiege.evaluation.evaluator import create_sample
from flowsiege.evaluation.setup import DefendedModel, EvaluationSetup
from flowsiege.models.base import FlowModel
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.structures.batch import Batch
from flowsiege.structures.records import Sample
from flowsiege.threat_models.base import FixedFrames
from flowsiege.training.adversary import perturb_batch

PATCH_STEP_FACTOR = 10  # a patch's steps, as a multiple of --scoring-steps


def evaluate_training(
    run: RunDirectory,
    config: TrainConfig,
    setup: EvaluationSetup,
    networks: Mapping[str, FlowModel],
    data: TrainingSets,
    stage: Stage,
) -> ResultPart:
    """Return the samples of each network, with what the training of any patches recorded.

    Args:
        run: Keeps the checkpoints and the saved tensors.
        config: With its defaults resolved.
        setup: Gives the device and the custom metrics.
        networks: By the `weights` setting of their rows: `before` or `after`.
        data: The evaluation set, and the pairs to train patches on.
        stage: The last stage, whose crop and first dataset patches are trained on.
    """
    evaluator = create_evaluator(config, setup.components)
    recorded = ResultPart()
    patches: dict[str, Attacks] = {}
    if config.attack == "patch":
        datasets = data.get_datasets(stage) or [TransformedDataset(splits.create_training_scenes(None))]
        first_pair = data.evaluation_set.read(0).to(setup.device)
        for label, network in networks.items():
            target = DefendedModel("none", label, network, None)
            patches[label], part = _train_patch(run, config, stage, target, datasets[0], first_pair)
            recorded += part

    def evaluate_pair(clean: Batch) -> Iterator[Sample]:
        for label, network in networks.items():
            cached = cache_forward(network, clean)
            yield create_sample(clean, "none", "none", [evaluator.measure_clean(cached)], weights=label)
            if config.attack:
                attacks = {**_create_perturbations(config, cached), **patches.get(label, {})}
                for attack, threat_model in attacks.items():
                    measurements = evaluator.measure_attack(cached, threat_model)
                    yield create_sample(clean, "none", attack, measurements, weights=label)

    return recorded + evaluate_pairs(
        run, data.evaluation_set, evaluate_pair, setup.device, quiet=config.quiet
    )


def _train_patch(
    run: RunDirectory,
    config: TrainConfig,
    stage: Stage,
    target: DefendedModel,
    training_set: TransformedDataset,
    first_pair: Batch,
) -> tuple[Attacks, ResultPart]:
    """Return a noise control and a patch against `target`, with what the training recorded."""
    patch_config = PatchConfig(
        size=config.size,
        steps=PATCH_STEP_FACTOR * config.scoring_steps,
        train_crop=stage.crop,
        seed=config.seed,
        quiet=config.quiet,
    )
    components = load_tensor_options(patch_config, first_pair.frame1.device)
    trainer = PatchTrainer(PatchPlan(patch_config, components, training_set, target.model, first_pair), run)
    patch = trainer.train_patch(PatchRequest(target, suffix=f" {target.slug} the training")).patch
    patches = {"noise-patch": create_noise_patch(patch, config.seed), "patch": patch}
    return place_patches(patch_config, components, patches), trainer.recorded


def _create_perturbations(config: TrainConfig, cached: CachedForward) -> Attacks:
    """Return noise, I-FGSM, and one attack that the training did not use."""
    attacked = {"noise": sample_bounded_noise(cached.clean, config.epsilon, "linf", "both", config.seed)}
    unseen_attack = "pgd" if config.attack == "mifgsm" else "mifgsm"
    for attack in "ifgsm", unseen_attack:
        attacked[attack] = perturb_batch(
            cached.model,
            cached.clean,
            attack,
            epsilon=config.epsilon,
            steps=config.scoring_steps,
            seed=config.seed,
            callback=lambda _: None,
            clean_flow=cached.clean_flow,
        )
    return {name: FixedFrames(frames) for name, frames in attacked.items()}
