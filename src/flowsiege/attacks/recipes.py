"""Named ways to train a patch: presets of initialization, parameterization, loss and optimizer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from torch import Tensor

from flowsiege.attacks.optimizers import (
    DEFAULT_LEARNING_RATES,
    OptimizerFactory,
    OptimizerName,
    compute_annealed_rate,
)
from flowsiege.defenses.base import Preprocessing
from flowsiege.defenses.lgs import is_mild_lgs
from flowsiege.errors import create_unknown_name_error
from flowsiege.ops.surrogates import Surrogate
from flowsiege.structures.flow_inputs import FlowFunction
from flowsiege.structures.threats import CHOSEN_POSE_THREATS, MOVING, RANDOM_POSE
from flowsiege.threat_models.patch import PYRAMID_LEVELS, Parameterization, PyramidLevel

RecipeName = Literal["auto", "thesis", "blind"]

AUTO_STEPS = 1000
DEFAULT_SIZES = {"auto": 100, "thesis": 50, "blind": 100}
LEFT, RIGHT, UP, DOWN = (-1, 0), (1, 0), (0, -1), (0, 1)

# What `auto` tries, as fields of `PatchRecipe`. Few steps leave room for the first ones only.
RANDOM_POSE_TRIALS: tuple[Mapping[str, Any], ...] = (
    {},
    {"parameterization": "smooth"},
    {"optimizer": "normalized-adam", "learning_rate": 0.04, "surrogate": "bpda"},
    {"optimizer": "normalized-adam", "learning_rate": 0.04},
    {"learning_rate": 0.005, "surrogate": "smooth"},
)
FIXED_POSE_TRIALS: tuple[Mapping[str, Any], ...] = (
    {"warm_up": LEFT},
    {"warm_up": DOWN, "surrogate": "bpda"},
    {"parameterization": "smooth", "decoy": 1},
    {"warm_up": RIGHT},
    {"warm_up": UP},
    {"surrogate": "exact"},
    {"parameterization": "pyramid", "optimizer": "sign", "learning_rate": 0.015, "decoy": 2},
    {"warm_up": DOWN, "learning_rate": 0.03, "decoy": 1},
)
# A patch that moves drags the flow around it from the start, so that it may need no warm-up.
MOVING_TRIALS = (FIXED_POSE_TRIALS[0], {"learning_rate": 0.07, "surrogate": "bpda"}, *FIXED_POSE_TRIALS[2:])


@dataclass(frozen=True)
class PatchRecipe:
    """How a patch is trained. The defaults are those of the first trial of `auto` at random poses.

    Attributes:
        initialization: `black`; `gray` with noise; or `screened`, the best of several stripes, with or
            without a decoy, and of any earlier patches.
        parameterization: As in `PatchThreatModel`; likewise `levels`, `smoothness` and `derivative_order`.
        loss: A name in `LOSSES`, or a function (flow, inputs) -> (N,) to minimize.
        optimizer: As in `create_optimizer`, and likewise `learning_rate` and `clip`. None: random search.
        steps: The step count of one patch.
        steps_per_pair: How many steps share one crop, and so one clean pass.
        stretch: Each axis of a crop is stretched by a random factor from 1 to this.
        anneals: Whether the learning rate falls to zero over the last 40 % of the updates.
        decoy: The side in pixels of the squares of a fixed checkerboard, which raises the frame's largest
            derivative. Default: none, or that of the screened initialization.
        surrogate: The backward pass: `exact`; `smooth`, with a ramp as the derivative of each ReLU; or
            `bpda`, which also takes the identity as that of the defense.
        warm_up: The direction, as x and y, in which the first updates push the flow on and around the patch.
            It applies at a chosen pose, with the default loss and without a target or a mask.
        trials: Fields to replace. Each set is tried for a few steps, and the best one continues.
        counts_comparisons: Whether the passes that compare patches count as steps.
    """

    initialization: Literal["black", "gray", "screened"] = "screened"
    parameterization: Parameterization = "pyramid"
    levels: tuple[PyramidLevel, ...] = PYRAMID_LEVELS
    smoothness: float = 0.0
    derivative_order: int = 1
    loss: str | FlowFunction = "log-endpoint"
    optimizer: OptimizerName | OptimizerFactory | None = "sign"
    learning_rate: float = 0.015
    clip: float = 1 / 255
    steps: int = AUTO_STEPS
    steps_per_pair: int = 8
    stretch: float = 1.0
    anneals: bool = True
    decoy: int | None = None
    surrogate: Surrogate = "exact"
    warm_up: tuple[float, float] | None = None
    trials: tuple[Mapping[str, Any], ...] = ()
    counts_comparisons: bool = True

    def override_fields(self, **values: Any) -> "PatchRecipe":
        """Return a copy with the `values` that are not None, in its trials too.

        Another optimizer has its default learning rate.
        """
        values = {name: value for name, value in values.items() if value is not None}
        if values.get("optimizer", self.optimizer) != self.optimizer:
            values.setdefault(
                "learning_rate", DEFAULT_LEARNING_RATES.get(values["optimizer"], self.learning_rate)
            )
        coupled = {"optimizer", "learning_rate"}  # a learning rate holds for one optimizer
        fixed = values.keys() | (coupled if coupled & values.keys() else set())
        trials = tuple({name: v for name, v in trial.items() if name not in fixed} for trial in self.trials)
        values.setdefault("trials", trials)
        return replace(self, **values)

    def list_trials(self) -> list["PatchRecipe"]:
        """Return the distinct recipes that `trials` stands for; without trials, this one."""
        recipes = [replace(self, trials=(), **fields) for fields in self.trials or [{}]]
        return [recipe for index, recipe in enumerate(recipes) if recipe not in recipes[:index]]

    def compute_learning_rate(self, peak: float | Tensor, update_count: int, step: int) -> float | Tensor:
        """Return the learning rate of one update.

        Args:
            peak: The rate before annealing, or (K,) of them.
            update_count: The updates in all.
            step: The update's index.
        """
        return compute_annealed_rate(peak, update_count, step) if self.anneals else peak


def select_recipe(
    name: RecipeName, defense: Preprocessing | None = None, threat: str = RANDOM_POSE
) -> PatchRecipe:
    """Return a built-in recipe.

    Args:
        name: `auto` is the strongest; `thesis` is that of Lis 2022; `blind` needs no gradient.
        defense: Selects the settings of `thesis`, and the derivative that any `smoothness` penalizes.
        threat: The built-in threat model to train for.
    """
    if name not in get_args(RecipeName):
        raise create_unknown_name_error("recipe", str(name), get_args(RecipeName))
    recipe = PatchRecipe(derivative_order=(defense and defense.order) or 1)
    if name == "auto" and threat in CHOSEN_POSE_THREATS:
        return replace(
            recipe,
            initialization="gray",
            parameterization="clip",
            optimizer="normalized-adam",
            learning_rate=0.15,
            steps_per_pair=2,
            surrogate="smooth",
            trials=MOVING_TRIALS if threat == MOVING else FIXED_POSE_TRIALS,
        )
    if name == "auto":
        return replace(recipe, trials=RANDOM_POSE_TRIALS)
    recipe = replace(recipe, parameterization="clip", anneals=False, counts_comparisons=False)
    if name == "blind":
        return replace(recipe, optimizer=None, learning_rate=0)
    # Lis 2022, sections 4.3.1 to 4.3.3.
    recipe = replace(
        recipe, initialization="black", loss="cosine", optimizer="clipped", steps_per_pair=1, stretch=1.5
    )
    if defense is None:
        return replace(recipe, steps=10_000, learning_rate=1000)
    if is_mild_lgs(defense):
        return replace(recipe, steps=20_000, learning_rate=10, clip=0.008, smoothness=1e-3)
    return replace(recipe, steps=20_000, optimizer="sign", learning_rate=0.004, smoothness=1e-8)
