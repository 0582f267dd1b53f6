"""Options of the commands that run a network on frames."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from flowsiege._utils.settings import DEFAULT_MODEL, Settings
from flowsiege.config.base import RunConfig
from flowsiege.config.fields import (
    AreaArgument,
    DataArgument,
    DefenseArgument,
    FunctionList,
    Hidden,
    Listed,
    Many,
    ModelArgument,
    PathOrName,
    Size,
    TensorArgument,
    UserPath,
    parse_size,
)
from flowsiege.errors import InputError
from flowsiege.structures.threats import CHOSEN_POSE_THREATS, MAX_SHIFT, MOVING, RANDOM_POSE, PatchThreat


class NetworkConfig(Settings):
    model: ModelArgument = DEFAULT_MODEL
    """From 'flowsiege list', FILE.py:CALLABLE or ptlflow:NAME; settings follow, as in raft:iterations=24."""
    weights: PathOrName | None = None
    """A checkpoint, a directory (SPyNet), a published name, or 'random'. Default: the published weights."""
    device: str | None = None
    """cpu, cuda, cuda:1, ... Default: the best one present."""
    quiet: bool = False
    """Show no progress."""
    tf32: bool = False
    """On a GPU, allow the faster and less precise TF32 convolutions and matrix products."""

    def list_defenses(self) -> list[Any]:
        """Return the defense of each evaluated model; `none` stands for the undefended network."""
        return [getattr(self, "defense", "none")]

    def list_other_models(self) -> list[Any]:
        """Return the networks to load beside `model`."""
        return list(getattr(self, "train_models", ()))

    @property
    def crop_size(self) -> tuple[int, int] | None:
        """Height and width of `crop`, for a command that has it."""
        return parse_size(crop) if (crop := getattr(self, "crop", None)) else None

    @property
    def resize_size(self) -> tuple[int, int] | None:
        """Likewise of `resize`."""
        return parse_size(resize) if (resize := getattr(self, "resize", None)) else None


class DefenseConfig(Settings):
    defense: DefenseArgument = "none"
    """lgs, ilp, guard, jpeg, tv or FILE.py:CALLABLE, with settings as in lgs:threshold=0.1,strength=2.3."""


class EvaluationConfig(RunConfig, NetworkConfig):
    # Files are identified by their content, so they may move between attempts.
    incidental: ClassVar[set[str]] = RunConfig.incidental | {
        "weights",
        "data",
        "train_data",
        "patch",
        "raw_data",
        "mapping",
    }
    scene_count: ClassVar[int] = 8  # generated without `data` or `limit`

    data: DataArgument | None = None
    """Pairs to evaluate on: a dataset's root, a directory of frames or a video. Default: generated scenes."""
    truth: Literal["occ", "noc"] = "occ"
    """KITTI's ground truth: all pixels, or only those that stay visible."""
    crop: Size | None = None
    """Center crop of the evaluated pairs, as HxW."""
    resize: Size | None = None
    """Resize the evaluated pairs to HxW, after any crop."""
    limit: int | None = Field(None, ge=1)
    """Evaluate only the first N pairs."""
    every: int = Field(1, ge=1)
    """Evaluate only every Nth pair, as for a long video."""
    metrics: FunctionList = Field([], max_length=100)
    """Further metrics, each a function (flow, inputs) or a Metric, as FILE.py:NAME or LABEL=FILE.py:NAME."""
    save: Annotated[list[Literal["flows", "poses", "frames"]], Listed, Many] = Field([])
    """Also store these tensors, for each pair and condition."""
    # A sweep evaluates the pairs in shards (index, count), then merges their directories into the whole run.
    shard: Annotated[tuple[int, int] | None, Hidden] = Field(None, exclude=True)
    shard_directories: Annotated[list[UserPath], Hidden] = Field([], exclude=True)
    # The hashes under which a sweep planned this job; its files may change while it is queued.
    planned_inputs: Annotated[dict[str, str], Hidden] = Field({}, exclude=True)


class TrainingDataConfig(EvaluationConfig):
    train_data: DataArgument | None = None
    """Pairs to train on. Default: a part of --data that is not evaluated, or generated scenes."""
    keep_overlap: bool = False
    """Train also on the KITTI raw drives that KITTI 2015 was cut from."""


class MotionConfig(EvaluationConfig):
    patch_area: Literal["left-out", "scored"] = "left-out"
    """The patch's own pixels: excluded (Lis 2022), or compared with its own motion, zero if it is static."""
    motion: Literal["static", "random", "realistic"] = "static"
    """Between the frames the patch is static, shifts, rotates and scales at random, or follows the scene."""
    raw_data: UserPath | None = None
    """For realistic motion: the root of KITTI raw, with calibration and OXTS records."""
    mapping: UserPath | None = None
    """For realistic motion: train_mapping.txt. Default: that of a development kit beside --data."""


class PoseConfig(MotionConfig):
    placements: int = Field(4, ge=1, le=1000)
    """Random poses of the patch on each evaluated pair."""
    copies: int = Field(1, ge=1, le=64)
    """Copies of the patch in each frame."""
    opacity: float = Field(1.0, gt=0, le=1)
    """Below 1 the scene shows through the patch."""


class ObjectiveConfig(Settings):
    target: TensorArgument | None = None
    """Move the flow toward zero, negated, text:WORDS or a flow file."""
    mask: AreaArgument | None = None
    """The pixels that count: TOP,LEFT,BOTTOM,RIGHT in the evaluated frames, or a mask image. Default: all."""
    frame_transforms: FunctionList = Field([], max_length=100)
    """Transforms of the attacked frames and of the clean reference, each as FILE.py:NAME."""


class PatchThreatConfig(ObjectiveConfig, PoseConfig):
    region: AreaArgument | None = None
    """Where the patch may lie, in the forms of --mask. Default: anywhere."""
    patch_transforms: FunctionList = Field([], max_length=100)
    """Transforms of the patch's colors, each as FILE.py:NAME."""
    position: tuple[int, int] | None = None
    """Top and left of a fixed-pose or moving patch in frame 1. Default: the attacker chooses."""
    shift: tuple[int, int] | None = None
    """Rows down and columns to the right that a moving patch shifts by. Default: the attacker chooses."""

    def check_pose_options(self, threats: Collection[Any]) -> None:
        """Raise InputError if an option applies to none of the built-in threat models among `threats`."""
        if self.shift is not None and MOVING not in threats:
            raise InputError("--shift needs --threat moving.")
        if self.shift is not None and max(map(abs, self.shift)) > MAX_SHIFT:
            raise InputError(f"--shift must be at most {MAX_SHIFT} px along each axis, got {self.shift}.")
        has_chosen_pose = any(threat in threats for threat in CHOSEN_POSE_THREATS)
        if self.position is not None and not has_chosen_pose:
            raise InputError("--position needs --threat fixed-pose or moving.")
        if has_chosen_pose and RANDOM_POSE not in threats and (self.copies > 1 or self.motion != "static"):
            raise InputError(
                "A fixed-pose or moving patch has one copy and no random motion. "
                "Leave out --copies and --motion."
            )


class EvaluateConfig(DefenseConfig, PatchThreatConfig):
    """Evaluate a network on clean frames, and under an existing patch."""

    command = "evaluate"

    patch: TensorArgument | None = None
    """A patch to evaluate beside a noise control: a file, or stripes, checkerboard or noise."""
    threat: PatchThreat | None = None
    """The threat model. Default: that of --position and --shift, or the one it was trained for."""


class FlowConfig(DefenseConfig, NetworkConfig):
    out: UserPath | None = None
    """For a pair: .flo, .png (KITTI), .pfm, .flo5, .npy, or .jpg in color. For more: a directory or .mp4."""
    overwrite: bool = False
    """Also replace files that flowsiege did not write, or that were modified since. Never an input."""
    format: Literal["colour", "flo", "png", "pfm", "flo5", "npy"] = "colour"
    """What to write for each pair when --out is a directory."""
    scale: float | None = Field(None, gt=0)
    """The flow's norm, in pixels, that gets full color. Default: from the flow, and equal for all pairs."""
    limit: int | None = Field(None, ge=1)
    """Only the first N pairs of a directory or video."""
    colour: bool = False
    """Write a .png as a color image, not in KITTI's format."""
    crop: Size | None = None
    """Center crop of the frames, as HxW."""
    resize: Size | None = None
    """Resize the frames to HxW, after any crop. The flow has that size."""
