"""Options of the patch studies."""

from typing import Annotated, Any, Literal

from pydantic import Field

from flowsiege._utils.settings import DEFAULT_MODEL
from flowsiege.config.attacks import PatchTrainingConfig, SourceModelsConfig
from flowsiege.config.evaluation import DefenseConfig, MotionConfig, PoseConfig
from flowsiege.config.fields import DefenseArgument, Hidden, Listed, Many, ModelArgument, TensorArgument

Study = Literal["shape", "contrast", "colours", "width", "angle"]


class GridConfig(DefenseConfig, MotionConfig):
    """Options of the commands that evaluate a patch over a grid of positions."""

    stride: int = Field(25, ge=1, le=16384)
    """Pixels between the patch's positions."""


class LocateConfig(GridConfig):
    """Map the deviation that a patch causes by its position."""

    command = "locate"

    patch: TensorArgument = "stripes"
    """A file, or stripes, checkerboard or noise, with settings as in stripes:size=102."""
    search: bool = False
    """Search for the worst position with a fifth of the passes, instead of the whole map."""


class PatternsConfig(GridConfig):
    """Evaluate handcrafted patches by shape, contrast, colors, stripe width and angle."""

    command = "patterns"
    scene_count = 2

    studies: Annotated[list[Study], Listed, Many] = Field(
        ["shape", "contrast", "colours", "width", "angle"], min_length=1
    )
    """What to vary."""
    size: int = Field(100, ge=4, le=2048)
    """The patches' diameter in pixels."""
    stride: int = Field(50, ge=1, le=16384)
    """Pixels between the patch's positions."""
    whole_grid: bool = False
    """Evaluate every position, as Schrodi et al. 2022 do at a stride of 25, instead of searching."""


class TransferConfig(DefenseConfig, PatchTrainingConfig):
    """Train a patch on each of several networks, and evaluate it on all."""

    command = "transfer"
    positional = "models"

    model: Annotated[ModelArgument, Hidden] = DEFAULT_MODEL  # the first of `models`
    weights: Annotated[str | None, Hidden] = None
    models: Annotated[list[ModelArgument], Listed, Many] = Field([])
    """The networks, each as NAME or NAME@WEIGHTS. A patch is trained on each and evaluated on all."""
    together: bool = False
    """Also train one patch on all of them at once."""

    def list_other_models(self) -> list[Any]:
        return self.models[1:]


class TuneConfig(SourceModelsConfig):
    """Map the EPE over a defense's threshold and strength, and recommend a setting."""

    command = "tune"

    defense: DefenseArgument = "lgs"
    """lgs or ilp; its other settings stay as given."""
    patch: TensorArgument | None = None
    """The patch to defend against. Default: one trained without the defense."""
    thresholds: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Listed, Many] = Field(
        [0.04, 0.08, 0.12, 0.16, 0.24, 0.32, 0.4], min_length=1, max_length=100
    )
    """The map's columns."""
    strengths: Annotated[list[Annotated[float, Field(ge=0, le=1e6)]], Listed, Many] = Field(
        [1.5, 3, 6, 15, 30], min_length=1, max_length=100
    )
    """The map's rows."""
    placements: int = Field(1, ge=1, le=1000)
    """Random poses of the patch on each evaluated pair."""


class InspectConfig(DefenseConfig, PoseConfig):
    """Show what a patch does inside the network."""

    command = "inspect"
    scene_count = 32  # fewer are too few points for an embedding

    patch: TensorArgument = "stripes"
    """A file, or stripes, checkerboard or noise, with settings as in stripes:size=102."""
    replace: Annotated[list[str], Listed, Many] | None = None
    """Layers to take from a pass with a noise patch, joined by +. Default: corr, conv_redir, and both."""
    placements: int = Field(1, ge=1, le=1000)
    """Random poses of the patch on each evaluated pair."""
