"""Training users' threat models and running users' attacks, each beside its own noise control."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import safetensors.torch
import torch

from flowsiege._utils.custom_code import convert_exceptions
from flowsiege._utils.seeding import create_generator
from flowsiege.attacks.dataset_training import create_threat_training
from flowsiege.attacks.losses import resolve_loss
from flowsiege.attacks.objective import Objective
from flowsiege.attacks.result import AttackResult
from flowsiege.backends.base import CachedForward
from flowsiege.commands.shared.patch_plan import PatchPlan
from flowsiege.commands.shared.placement import place_patches
from flowsiege.commands.shared.tensor_options import load_patch
from flowsiege.commands.shared.training_runs import (
    describe_loss,
    describe_training_data,
    train_with_checkpoints,
)
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.errors import InputError
from flowsiege.evaluation.conditions import AttackGroup
from flowsiege.evaluation.controls import create_randomized_copy, randomize_signs
from flowsiege.evaluation.custom_attacks import (
    attack_pair,
    call_attack,
    convert_frames,
    diagnose_unused_options,
    select_accepted_options,
    takes_dataset,
)
from flowsiege.evaluation.setup import Components, DefendedModel, EvaluationSetup
from flowsiege.io.patches import encode_patch_file, round_to_8_bits
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.structures.threats import FixedPose, PlacedPatch
from flowsiege.threat_models.base import FixedFrames, ThreatModel, render_attack, sample_batch_parameters
from flowsiege.threat_models.patch import PatchThreatModel
from flowsiege.threat_models.perturbation import PerturbationThreatModel
from flowsiege.threat_models.placement import PatchPlacement

TRANSFER_SUFFIX = " (non-adaptive)"


def create_custom_groups(
    run: RunDirectory,
    plan: PatchPlan,
    setup: EvaluationSetup,
    training_set: TransformedDataset,
    first_pair: Batch,
) -> tuple[list[list[AttackGroup]], ResultPart]:
    """Return the groups for each of `setup.targets`, and what their training recorded.

    A defended model meets the attack that was made through its defense, and any that was made without it.

    Args:
        run: Keeps the checkpoints and the patches.
        plan: Gives the resolved config, the recipe and the training crops.
        setup: Gives the threat models and the attacks.
        training_set: What an attack of the form (model, data) gets.
        first_pair: The first evaluated pair, on which each attack is tried at once.
    """
    groups: list[list[AttackGroup]] = [[] for _ in setup.targets]
    recorded, components, seed = ResultPart(), setup.components, plan.config.seed
    attacks = dict(sorted(components.attacks.items(), key=lambda item: takes_dataset(item[1])))
    for index, (name, attack) in enumerate((attacks | components.threat_models).items()):
        is_threat_model = name in components.threat_models
        if not is_threat_model:
            diagnostics = diagnose_unused_options(name, attack, components)
            recorded += ResultPart(diagnostics=diagnostics)
        if not is_threat_model and not takes_dataset(attack):
            pair_attack = _PairAttack(name, attack, setup, seed)
            result = pair_attack.attack_pair(setup.targets[0], first_pair)
            convert_frames(name, result, first_pair)
            recorded += _describe_objective(name, result)
            for target, target_groups in zip(setup.targets, groups, strict=True):
                target_groups.append(AttackGroup(partial(pair_attack.create_attacks, target), name))
            continue
        nonadaptive: dict[str, ThreatModel] = {}
        for target, target_groups in zip(setup.targets, groups, strict=True):
            attacked, stem = setup.get_attacked_model(target), f"custom-{index}-{target.slug}"
            if is_threat_model:
                trained, part = _train_threat_model(run, stem, name, plan, attacked, first_pair.size)
            else:
                data, options = replace(training_set, uncropped=False), _get_options(components, first_pair)
                result = call_attack(
                    name, attack, attacked.model, data, seed=seed, device=setup.device, **options
                )
                has_transforms = "frame_transforms" in select_accepted_options(attack, options)
                trained = _convert_result(name, result, plan, has_transforms=has_transforms).to(setup.device)
                part = describe_training_data(plan.sampler) + _describe_objective(name, result)
            recorded += part
            _store_threat_model(run, f"{target.label}/{name}", stem, trained)
            with (
                torch.no_grad(),
                convert_exceptions(f"The result of {name} does not fit the evaluated pairs"),
            ):
                render_attack(
                    trained,
                    first_pair,
                    sample_batch_parameters(trained, [create_generator("probe")], first_pair),
                )
            control = create_randomized_copy(trained, seed)
            target_groups.append(AttackGroup({"noise": control, **nonadaptive, name: trained}, name))
            if target.defense is None:
                nonadaptive = {name + TRANSFER_SUFFIX: trained}
    return groups, recorded


def _get_options(components: Components, clean: Batch) -> dict[str, Any]:
    options = components.get_attack_options()
    if callable(components.target):
        options["target"] = components.target(clean)[0]
    return options


def _describe_objective(name: str, result: AttackResult) -> ResultPart:
    return ResultPart(summary={"targeted_attacks": [name]} if result.is_targeted else {})


class _PairAttack:
    """An attack of the form (model, frame1, frame2). It keeps the last undefended pair's frames."""

    def __init__(self, name: str, attack: Callable[..., Any], setup: EvaluationSetup, seed: int):
        self.name, self.attack, self.setup, self.seed = name, attack, setup, seed
        self.nonadaptive: dict[str, AttackedBatch] = {}

    def attack_pair(self, target: DefendedModel, clean: Batch) -> AttackResult:
        model, options = (
            self.setup.get_attacked_model(target).model,
            _get_options(self.setup.components, clean),
        )
        return attack_pair(self.name, self.attack, model, clean, seed=self.seed, **options)

    def create_attacks(self, target: DefendedModel, cached: CachedForward) -> dict[str, ThreatModel]:
        attacked = convert_frames(self.name, self.attack_pair(target, cached.clean), cached.clean)
        versions = {"noise": randomize_signs(cached.clean, attacked, self.seed)}
        if target.defense is None:
            self.nonadaptive = {self.name + TRANSFER_SUFFIX: attacked}
        else:
            versions |= self.nonadaptive
        versions[self.name] = attacked
        return {
            name: FixedFrames(frames, self.setup.components.frame_transforms)
            for name, frames in versions.items()
        }


def _train_threat_model(
    run: RunDirectory,
    checkpoint: str,
    name: str,
    plan: PatchPlan,
    target: DefendedModel,
    size: tuple[int, int],
) -> tuple[ThreatModel, ResultPart]:
    """A threat model may refer to positions in the frame, so it is trained at the evaluated `size`."""
    components, recipe = plan.components, plan.create_recipe(target.defense)
    objective = Objective(resolve_loss(recipe.loss), components.target, components.mask)
    sampler = replace(plan.sampler, size=size, is_centered=True)
    training = create_threat_training(
        target.model, components.threat_models[name], objective, sampler, recipe, plan.device
    )
    training.threat_model.add_frame_transforms(components.frame_transforms)
    label = f"threat model {name}" + (f" against {target.label}" if target.defense else "")
    part = train_with_checkpoints(
        run, training, checkpoint, label, describe_loss(recipe.loss), quiet=plan.config.quiet
    )
    return training.threat_model, part


def _convert_result(name: str, result: AttackResult, plan: PatchPlan, *, has_transforms: bool) -> ThreatModel:
    """Return the threat model that applies the `result` of an attack on a dataset to other pairs."""
    if result.patch is not None and (
        result.threat_model is None or isinstance(result.threat_model, PatchThreatModel)
    ):
        patch = round_to_8_bits(load_patch(result.patch.detach()))
        pose = result.pose if isinstance(result.pose, FixedPose) else None
        (placed,) = place_patches(plan.config, plan.components, {name: PlacedPatch(patch, pose)}).values()
        if result.threat_model is not None:
            placed.placement = _merge_placements(result.threat_model.placement, placed.placement)
        return placed
    if result.threat_model is not None:
        threat_model = copy.deepcopy(result.threat_model)
    elif result.perturbation is not None:
        threat_model = PerturbationThreatModel(result.perturbation.detach().split(1), 1.0)
    else:
        raise InputError(
            f"The attack {name} gets a dataset, so it must return a patch, perturbation or threat_model."
        )
    if not (has_transforms and threat_model.frame_transforms):
        threat_model.add_frame_transforms(plan.components.frame_transforms)
    return threat_model


def _merge_placements(trained: PatchPlacement, evaluated: PatchPlacement) -> PatchPlacement:
    """Return the run's placement, with each setting that the attack changed from its default."""
    placement = PatchPlacement(
        motion=evaluated.motion if trained.motion == "static" else trained.motion,
        copies=evaluated.copies if trained.copies == 1 else trained.copies,
        opacity=evaluated.opacity if trained.opacity == 1 else trained.opacity,
        region=evaluated.region if trained.region is None else trained.region,
        patch_transforms=(trained.patch_transforms or evaluated.patch_transforms).stages,
    )
    return placement.fix_pose(trained.pose or evaluated.pose)


def _store_threat_model(run: RunDirectory, key: str, stem: str, threat_model: ThreatModel) -> None:
    if isinstance(threat_model, PatchThreatModel):
        patch = threat_model.compute_patches()[0].detach()
        run.write_artifact(
            f"patch/{key}", f"patches/{stem}.png", encode_patch_file(patch, threat_model.placement.pose)
        )
    else:
        state = {
            name: tensor.cpu().clone(memory_format=torch.contiguous_format)
            for name, tensor in threat_model.state_dict().items()
        }
        run.write_artifact(f"threat/{key}", f"tensors/{stem}.safetensors", safetensors.torch.save(state))
