"""Options of the commands that change whole frames."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, PrivateAttr, model_validator

from flowsiege.config.evaluation import DefenseConfig, EvaluationConfig, ObjectiveConfig, TrainingDataConfig
from flowsiege.config.fields import (
    ALL_AS_TYPED,
    AS_TYPED,
    Fraction01,
    FunctionArgument,
    Listed,
    Many,
    TensorArgument,
    ThreatArgument,
    UserPath,
)

Corruption = Literal[
    "gaussian-noise",
    "shot-noise",
    "impulse-noise",
    "defocus-blur",
    "glass-blur",
    "motion-blur",
    "zoom-blur",
    "snow",
    "frost",
    "fog",
    "brightness",
    "contrast",
    "elastic",
    "pixelate",
    "jpeg",
]


class PerturbConfig(DefenseConfig, ObjectiveConfig, TrainingDataConfig):
    """Attack whole frames within one or more Lp bounds."""

    command = "perturb"
    incidental = TrainingDataConfig.incidental | {"perturbation"}

    attack: FunctionArgument = "ifgsm"
    """fgsm, ifgsm, mifgsm, pgd, cospgd, apgd, pcfa or FILE.py:NAME on each pair; universal for all pairs."""
    threat: ThreatArgument | None = None
    """A ThreatModel, as FILE.py:NAME, to optimize on each pair instead of an Lp-bounded perturbation."""
    epsilon: Annotated[list[Fraction01], Listed, ALL_AS_TYPED] = Field([], max_length=100)
    """One or more bounds, as in 0.01 or 8/255. Default: 0.02 (pcfa: 0.005)."""
    steps: int | None = Field(None, ge=1, le=10**7)
    """Default: 40 (with a target: 100; pcfa: 20 of L-BFGS; universal: 1000)."""
    step_size: Annotated[Fraction01 | None, AS_TYPED] = None
    """Default: 0.002; where that cannot cross the bound, long steps that shrink."""
    norm: Literal["linf", "l2"] | None = None
    """linf bounds each value, l2 their root mean square. Default: linf (pcfa: l2)."""
    frames: Literal["both", "first", "second", "shared"] = "both"
    """Which frames change; shared adds one perturbation to both."""
    loss: FunctionArgument = "l2"
    """The distance between flows: l2, l1 or cosine; or a function (flow, inputs), as FILE.py:NAME."""
    against: Literal["truth", "prediction"] | None = None
    """Move away from this, with no target. Default: truth, or the prediction for pairs without it."""
    target: TensorArgument | None = None
    """Move toward zero, negated, next (the next pair's flow), text:WORDS or a flow file. pcfa: zero."""
    variable: Literal["clip", "tanh"] | None = None
    """How pcfa keeps the frames in range. Default: tanh, or clip for shared frames."""
    perturbation: UserPath | None = None
    """Evaluate a saved universal perturbation, and train none."""

    _unused_names: list[str] = PrivateAttr([])

    @model_validator(mode="after")
    def _check_attack(self) -> Self:
        if self.attack == "fgsm" and (self.steps or 1) > 1:
            raise ValueError("fgsm takes one step. Leave out --steps, or give --attack ifgsm.")
        if self.attack == "pcfa" and (self.norm == "linf" or self.step_size is not None):
            raise ValueError(
                "pcfa has an L2 bound and chooses its own steps. Leave out --norm and --step-size."
            )
        if self.variable == "tanh" and (self.attack != "pcfa" or self.frames == "shared"):
            raise ValueError("--variable tanh is for pcfa, with a perturbation of its own in each frame.")
        if self.against and self.target is not None:
            raise ValueError(
                f"--against {self.against} selects an untargeted attack, and --target a "
                "targeted one. Leave one of them out."
            )
        if self.train_data and (self.attack != "universal" or self.perturbation):
            raise ValueError("--train-data is for training with --attack universal. Leave it out.")
        if self.perturbation and self.epsilon:
            raise ValueError("A saved perturbation is evaluated as it is. Leave out --epsilon.")
        if self.perturbation and self.attack != "universal" and self._is_changed("attack"):
            raise ValueError(f"A saved perturbation is evaluated as it is. Leave out --attack {self.attack}.")
        replaced = [
            name for name in ("attack", "epsilon", "norm", "frames", "perturbation") if self._is_changed(name)
        ]
        if self.threat is not None and replaced:
            raise ValueError(
                f"--threat brings its own bounds and is optimized directly. Leave out --{replaced[0]}."
            )
        if self.perturbation:
            self._unused_names = [name for name in ("steps", "step_size", "loss") if self._is_changed(name)]
        return self

    def list_unused_options(self) -> list[str]:
        """Return the stated options without effect. They are valid, since a sweep's steps share options."""
        return [f"--{name.replace('_', '-')}" for name in self._unused_names]

    def _is_changed(self, name: str) -> bool:
        return bool(getattr(self, name) != PerturbConfig.model_fields[name].default)


class CorruptConfig(DefenseConfig, EvaluationConfig):
    """Evaluate a network under the common corruptions, by severity."""

    command = "corrupt"

    corruptions: Annotated[list[Corruption], Listed, Many] = Field(list(get_args(Corruption)), min_length=1)
    """Which to apply. Default: all 15."""
    severities: Annotated[list[Annotated[int, Field(ge=1, le=5)]], Listed, Many] = Field(
        [1, 2, 3, 4, 5], min_length=1
    )
    """From 1 to 5."""
    consistent: bool = False
    """Give both frames the same random draw. Default: each its own, as in Schrodi et al. 2022."""
