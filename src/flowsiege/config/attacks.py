"""Options of the commands that train patches."""

from typing import Annotated, Any, Literal, Self

from cyclopts import Parameter
from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from flowsiege.config.evaluation import DefenseConfig, PatchThreatConfig, PoseConfig, TrainingDataConfig
from flowsiege.config.fields import (
    AS_TYPED,
    DefenseArgument,
    FunctionArgument,
    FunctionList,
    Listed,
    Many,
    ModelArgument,
    PatchSize,
    Size,
    TensorArgument,
    ThreatArgument,
    parse_size,
)
from flowsiege.structures.threats import CHOSEN_POSE_THREATS, PATCH_THREATS, infer_threat


class PatchTrainingConfig(TrainingDataConfig, PoseConfig):
    size: Annotated[PatchSize | None, AS_TYPED] = None
    """The patch's diameter in pixels, or HxW for a rectangle. Default: 100 (thesis recipe: 50)."""
    shape: TensorArgument | None = None
    """disc, rectangle, or an image of the patch's alpha. Default: a disc, or with HxW a rectangle."""
    steps: int | None = Field(None, ge=1, le=10**7)
    """Steps per patch; shared by an audit's threats. Default: 1000 (thesis: 10000; defended: 20000)."""
    recipe: Literal["auto", "thesis", "blind"] = "auto"
    """auto is the strongest attack here; thesis is that of Lis 2022; blind is black-box."""
    train_crop: Size | None = None
    """Size of the random-pose training crops, as HxW. Default: 320x512, adapted to frames and patch."""
    batch_size: int = Field(1, ge=1, le=1024)
    """Pairs per step, each with its own pose. Raise it on a GPU."""
    steps_per_pair: int | None = Field(None, ge=1)
    """Steps that share one clean pass. Default: the recipe's."""
    loss: FunctionArgument | None = None
    """Replaces the recipe's loss: cosine, endpoint, squared, log-endpoint, or FILE.py:NAME."""
    update: Literal["clipped", "sign", "adam", "normalized-adam"] | None = None
    """Replaces the recipe's optimizer."""
    rate: float | None = Field(None, gt=0)
    """Replaces the recipe's learning rate."""
    clip: float | None = Field(None, gt=0)
    """Largest change per step of the clipped optimizer."""
    variable: Literal["clip", "tanh", "pyramid", "smooth"] | None = None
    """Replaces the recipe's parameterization of the colors."""
    smoothness: float | None = Field(None, ge=0)
    """Weight of the patch's mean derivative: second order against ILP, otherwise first."""
    seeds: int = Field(1, ge=1, le=100)
    """Train a patch for each of so many seeds, and keep the best on validation pairs. They share --steps."""
    rates: Annotated[list[PositiveFloat], Listed, Many] = Field([], max_length=20)
    """Likewise for each of these learning rates."""

    @model_validator(mode="after")
    def _check_recipe(self) -> Self:
        if self.recipe == "blind" and (self.update or self.variable):
            raise ValueError("The blind recipe uses no gradient. Leave out --update and --variable.")
        return self


class SourceModelsConfig(PatchTrainingConfig):
    train_models: Annotated[list[ModelArgument], Listed, Many] = Field([])
    """Networks to train on at once, each as NAME or NAME@WEIGHTS. Default: the evaluated one."""


class AttackConfig(PatchThreatConfig, SourceModelsConfig):
    attacks: FunctionList = Field([], max_length=100)
    """Further attacks, each a function (model, frame1, frame2) or (model, data), as for --metrics."""

    per_pair: bool = False
    """Train a patch on each evaluated pair, for that pair alone; by default with 100 steps."""

    def list_threats(self) -> list[Any]:
        """Return the names and objects of the threat models to train."""
        raise NotImplementedError

    def list_patch_threats(self) -> list[str]:
        """Return the built-in ones among those, in the order of their rows."""
        return [name for name in PATCH_THREATS if name in self.list_threats()]

    @property
    def has_chosen_pose(self) -> bool:
        """Whether the attacker chooses the pose in any of those."""
        return any(threat in CHOSEN_POSE_THREATS for threat in self.list_patch_threats())

    @property
    def scene_size(self) -> str | None:
        """The size, as HxW, that generated training scenes must hold. Some attacks train on whole frames."""
        sizes = [self.train_crop, self.crop if self.attacks or self.has_chosen_pose else None]
        heights_and_widths = list(zip(*(parse_size(size) for size in sizes if size), strict=True))
        return "x".join(str(max(sides)) for sides in heights_and_widths) or None

    @model_validator(mode="after")
    def _check_threats(self) -> Self:
        self.check_pose_options(self.list_patch_threats())
        if not self.per_pair:
            return self
        if self.train_data or self.train_crop or self.seeds > 1 or self.rates:
            raise ValueError(
                "--per-pair trains once on each evaluated pair. "
                "Leave out --train-data, --train-crop, --seeds and --rates."
            )
        if self.attacks or any(threat not in self.list_patch_threats() for threat in self.list_threats()):
            raise ValueError("--per-pair is for the built-in threat models. Run your own attacks separately.")
        return self


class PatchConfig(DefenseConfig, AttackConfig):
    """Train one patch, through the defense if there is one, evaluate it, and write patch.png."""

    command = "patch"

    threat: ThreatArgument | None = None
    """random-pose, fixed-pose, moving or FILE.py:NAME. Default: random-pose, unless --position is given."""

    def list_threats(self) -> list[Any]:
        return [infer_threat(self.position, self.shift) if self.threat is None else self.threat]


class AuditConfig(AttackConfig):
    """Measure the deviation that a patch causes, without a defense and with each one."""

    command = "audit"

    defenses: Annotated[
        list[DefenseArgument],
        Listed,
        BeforeValidator(lambda value: [] if value is None else value),
        Parameter(name=("--defense", "--defenses"), consume_multiple=True),
    ] = Field(["lgs", "ilp"])
    """Defenses to compare with the undefended network, each with optional settings."""
    threats: Annotated[
        list[ThreatArgument], Listed, Parameter(name=("--threat", "--threats"), consume_multiple=True)
    ] = Field(list(PATCH_THREATS), min_length=1, max_length=100)
    """The threat models: random-pose, fixed-pose, moving, or a ThreatModel as FILE.py:NAME."""
    skip_blind: bool = False
    """Do not check the trained patches against black-box ones."""
    skip_worst: bool = False
    """Do not search for the worst position of each optimized random-pose patch."""

    def list_defenses(self) -> list[Any]:
        return ["none", *self.defenses]

    def list_threats(self) -> list[Any]:
        return self.threats
