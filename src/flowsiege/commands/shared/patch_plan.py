"""Resolving the options of patch training: the recipe, the crops and the problem of each threat model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from torch import nn

from flowsiege._utils.custom_code import is_built_in
from flowsiege._utils.memory import create_placeholder_frames
from flowsiege._utils.seeding import create_generator
from flowsiege.attacks.context import DEFAULT_CROP
from flowsiege.attacks.patch import choose_random_crop
from flowsiege.attacks.patch_problem import PatchProblem
from flowsiege.attacks.pose_choice import POSITION_STRIDE, create_pose_choice
from flowsiege.attacks.recipes import PatchRecipe, select_recipe
from flowsiege.commands.shared.placement import create_placement
from flowsiege.config.attacks import AttackConfig, PatchTrainingConfig
from flowsiege.config.fields import parse_size
from flowsiege.datasets import splits
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.defenses.base import Preprocessing
from flowsiege.diagnostics.attack_plan import AttackPlan, select_training_size
from flowsiege.errors import InputError
from flowsiege.evaluation.setup import Components
from flowsiege.models.base import FlowModel
from flowsiege.structures.batch import Batch
from flowsiege.structures.flow_inputs import FlowFunction
from flowsiege.structures.threats import MAX_SHIFT, MOVING, RANDOM_POSE
from flowsiege.transforms.poses import check_patch_size

PER_PAIR_STEPS = 100  # for each threat model
# A chosen pose is trained on whole frames up to this size, such as KITTI's, and beyond it on their center.
MAX_WHOLE_FRAME_PIXELS = 600_000
MIN_WINDOW = 384, 1024


def list_patch_threats(config: PatchTrainingConfig) -> list[str]:
    """Return the built-in threat models that `config` trains patches for."""
    return config.list_patch_threats() if isinstance(config, AttackConfig) else [RANDOM_POSE]


def create_recipe(
    config: PatchTrainingConfig,
    defense: Preprocessing | None,
    loss: FlowFunction | None = None,
    threat: str | None = None,
) -> PatchRecipe:
    """Return the recipe of a config, with its overrides.

    Args:
        config: The options.
        defense: The one that the patch is trained through.
        loss: The config's custom loss.
        threat: A built-in threat model, which gets its share of the steps. Default: all steps.
    """
    threat_count = max(1, len(list_patch_threats(config)))
    default_steps = PER_PAIR_STEPS * threat_count if getattr(config, "per_pair", False) else None
    recipe = select_recipe(config.recipe, defense, threat or RANDOM_POSE).override_fields(
        parameterization=config.variable,
        loss=loss or config.loss,
        optimizer=config.update,
        learning_rate=config.rate,
        clip=config.clip,
        smoothness=config.smoothness,
        steps=config.steps or default_steps,
        steps_per_pair=config.steps_per_pair,
    )
    if threat is None or (config.recipe == "thesis" and not config.steps and not default_steps):
        return recipe  # the steps of Lis 2022 are those of each patch
    return replace(recipe, steps=math.ceil(recipe.steps / threat_count))


def compute_window_size(frame_size: Sequence[int], min_size: Sequence[int]) -> tuple[int, int]:
    """Return the least size from `min_size` whose center crop keeps the pixels of `frame_size` aligned."""
    stride = 2 * POSITION_STRIDE
    height, width = (frame_size - np.subtract(frame_size, min_size).clip(0) // stride * stride).tolist()
    return height, width


class PatchPlan:
    """What the patches of a run are trained on. All options are checked here, before any work.

    Args:
        config: The options.
        components: The patch's alpha, and any custom loss, target, mask, region and transforms.
        training_set: The pairs to train on.
        network: The undefended model that patches are trained on.
        evaluated_pair: The first evaluated pair, on the network's device.
        defenses: Those that patches are trained through.
        black_box_networks: Further networks that get patches without a gradient.

    Attributes:
        config: With the size, the crop, the recipe and the steps resolved.
        problems: By built-in threat model.
        sampler: Of the crops of `random-pose`; likewise `validation_sampler`, to compare seeds and rates.
        run_options: The keyword arguments of `execute_run` for a run that trains with this.
    """

    def __init__(
        self,
        config: PatchTrainingConfig,
        components: Components,
        training_set: TransformedDataset,
        network: FlowModel,
        evaluated_pair: Batch,
        defenses: Sequence[Preprocessing] = (),
        black_box_networks: Sequence[FlowModel] = (),
    ):
        if config.recipe == "auto" and not network.has_gradient:
            if config.update or config.variable:
                raise InputError(f"{network.name} has no gradient. Leave out --update and --variable.")
            config = config.model_copy(update={"recipe": "blind"})
        self.config, self.components = config, components
        self.device, self.frame_size = evaluated_pair.frame1.device, evaluated_pair.size
        self.problem = self._create_problem(network)
        self.size = self.problem.size
        self.problems = {threat: self._add_pose_choice(threat) for threat in list_patch_threats(config)}
        rates: list[float | None] = [*config.rates] or [None]
        self.seeds_and_rates = list(product(range(config.seeds), rates))
        if (steps := create_recipe(config, None).steps) < len(self.seeds_and_rates):
            raise InputError(
                f"{len(self.seeds_and_rates)} seeds and rates cannot share {steps} step(s). "
                "Give more --steps."
            )
        self.sampler, self.validation_sampler = self._create_samplers(training_set)
        networks = [network, *black_box_networks]
        crop = select_training_size(
            networks, defenses, evaluated_pair, self._choose_crop(), is_required=bool(config.train_crop)
        )
        self.sampler.size = self.validation_sampler.size = crop
        self.window_size = self._choose_window([*networks, *defenses])
        uses_gradient = config.recipe != "blind"
        for threat in self.problems:
            self._check_threat(threat, evaluated_pair)
        for size in {crop, *(self.get_samplers(threat)[0].size for threat in self.problems)}:
            frames = create_placeholder_frames(size, self.device).expand(config.batch_size, -1, -1, -1)
            network.check_input(frames, gradient=uses_gradient)
        self.run_options: dict[str, Any] = {
            "patch_size": self.size if self.problems else None,
            "inputs": {"train_data_fingerprint": training_set.pairs.compute_fingerprint()},
            "attack": AttackPlan(network, defenses, crop, config.batch_size, min(self.size), uses_gradient),
        }
        self.config = config.model_copy(update=self._resolve_options(steps))

    def create_recipe(self, defense: Preprocessing | None, threat: str | None = None) -> PatchRecipe:
        """Return the config's recipe against `defense`, with the share of the steps of any `threat`."""
        return create_recipe(self.config, defense, self.components.loss, threat)

    def get_samplers(self, threat: str) -> tuple[RandomCropSampler, RandomCropSampler]:
        """Return the samplers for the training and the validation under the built-in `threat`."""
        if threat == RANDOM_POSE:
            return self.sampler, self.validation_sampler
        size = self.frame_size if self.problems[threat].is_anchored else self.window_size
        training, validation = (
            replace(sampler, size=size, is_centered=True)
            for sampler in (self.sampler, self.validation_sampler)
        )
        return training, validation

    def _create_problem(self, network: FlowModel) -> PatchProblem:
        components, placement = self.components, create_placement(self.config, self.components)
        assert components.alpha is not None
        if placement.motion == "realistic":  # training crops have no camera geometry
            placement.motion = "static"
        return PatchProblem(
            network,
            components.alpha,
            self.device,
            placement,
            components.target,
            components.mask,
            components.frame_transforms,
        )

    def _add_pose_choice(self, threat: str) -> PatchProblem:
        config = self.config
        if threat == RANDOM_POSE or not isinstance(config, AttackConfig):
            return self.problem
        choice = create_pose_choice(threat, config.position, config.shift if threat == MOVING else None)
        return replace(self.problem, pose_choice=choice)

    def _check_threat(self, threat: str, evaluated_pair: Batch) -> None:
        problem, size = self.problems[threat], self.get_samplers(threat)[0].size
        check_patch_size(self.size, size)
        if problem.pose_choice:  # each raises if the patch does not fit
            problem.pose_choice.list_positions(problem.placement, self.size, size)
        elif self.components.region is not None:
            problem.placement.sample_parameters(create_generator("probe"), self.size, evaluated_pair)

    def _create_samplers(
        self, training_set: TransformedDataset
    ) -> tuple[RandomCropSampler, RandomCropSampler]:
        validation_set = training_set
        if len(self.seeds_and_rates) > 1:
            training_set, validation_set = (
                replace(training_set, pairs=pairs) for pairs in splits.hold_out_validation(training_set.pairs)
            )
        sampler = RandomCropSampler(
            training_set,
            DEFAULT_CROP,
            self.config.batch_size,
            self.config.seed,
            is_centered=self.problem.is_anchored,
            keeps_ground_truth=self.components.loss is not None,
        )
        return sampler, replace(sampler, pairs=validation_set)

    def _choose_crop(self) -> tuple[int, int]:
        config = self.config
        if self.problem.is_anchored or getattr(config, "per_pair", False):
            if config.train_crop and parse_size(config.train_crop) != self.frame_size:
                raise InputError(
                    "With --mask, --region or a target flow, training uses frames of the evaluated size. "
                    "Leave out --train-crop."
                )
            return self.frame_size
        if config.train_crop:
            return parse_size(config.train_crop)
        return choose_random_crop(self.size, self.sampler.sample_pair("size").size)

    def _choose_window(self, modules: Sequence[nn.Module]) -> tuple[int, int]:
        """Users' code may resize the frames or depend on positions, and then needs the evaluated size."""
        is_small = math.prod(self.frame_size) <= MAX_WHOLE_FRAME_PIXELS
        if is_small or not all(map(is_built_in, modules)) or getattr(self.config, "per_pair", False):
            return self.frame_size
        return compute_window_size(
            self.frame_size, np.maximum(MIN_WINDOW, np.add(self.size, 4 * MAX_SHIFT)).tolist()
        )

    def _resolve_options(self, steps: int) -> dict[str, Any]:
        config, (height, width) = self.config, self.size
        is_one_number = height == width and not isinstance(config.size, str)
        resolved: dict[str, Any] = {"size": height if is_one_number else f"{height}x{width}"}
        if not getattr(config, "per_pair", False):
            resolved["train_crop"] = "{}x{}".format(*self.sampler.size)
        if config.recipe != "thesis":  # its steps depend on the defense
            resolved["steps"] = steps
        return resolved
