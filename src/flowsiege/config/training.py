"""Options of `flowsiege train`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from flowsiege._utils.settings import Settings
from flowsiege.config.evaluation import EvaluationConfig
from flowsiege.config.fields import (
    AS_TYPED,
    DataArgument,
    Fraction01,
    Listed,
    Many,
    PathOrName,
    Size,
)

Steps = Annotated[int, Field(ge=1, le=10**7)]
BatchSize = Annotated[int, Field(ge=1, le=1024)]
LearningRate = Annotated[float, Field(gt=0)]
WeightDecay = Annotated[float, Field(ge=0)]
LogScale = Annotated[float, Field(ge=-3, le=3)]


def _list_datasets(value: Any) -> Any:
    """Wrap one dataset in a list. A list of (frame1, frame2, flow) tuples is one dataset."""
    if value is None:
        return value
    if not isinstance(value, list | tuple | set | Iterator):
        return [value]
    items = list(value)
    return [items] if items and _is_pair(items[0]) else items


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and any(hasattr(element, "shape") for element in item[:1])


def _split_paths(value: Any) -> Any:
    return value.split("+") if isinstance(value, str) else value


class Stage(Settings):
    """One cycle of the learning rate, on its own data."""

    data: Annotated[list[DataArgument], BeforeValidator(_split_paths)]
    steps: Steps
    batch_size: BatchSize
    rate: LearningRate
    weight_decay: WeightDecay
    crop: Size
    final_crop: Size | None = None
    smallest_scale: LogScale = -0.2  # as powers of two
    largest_scale: LogScale = 0.5
    gamma: float = Field(0.8, gt=0, le=1)  # of RAFT's loss
    frozen_norm: bool = False
    flip: bool = True  # random horizontal and vertical flips


class TrainConfig(EvaluationConfig):
    """Train a network or fine-tune it, also adversarially. Under torchrun, only rank 0 has a result."""

    command = "train"
    incidental = EvaluationConfig.incidental | {"stages"}

    weights: PathOrName | None = None
    """Fine-tune these: a file, a published name or 'bundled'. Default: none, unless there is --attack."""
    data: DataArgument | None = None
    """Labeled pairs to validate on; alone, its training split is trained on. Default: generated scenes."""
    train_data: Annotated[list[DataArgument], BeforeValidator(_list_datasets), Many] = Field([])
    """One or more labeled datasets to train on, drawn from equally. Default: generated scenes."""
    recipe: Literal["quick", "standard"] | None = None
    """quick is for the FlowNetC family from scratch, and the compact ones' default; standard is AdamW."""
    stages: Annotated[list[str], Listed, Many] = Field([], max_length=100)
    """chairs, things, sintel, kitti or custom, with settings as in chairs:data=FlyingChairs,steps=50000."""
    steps: Steps | None = None
    """Optimizer steps. Default: 4500 (standard recipe: 100000; fine-tuning: 2000)."""
    batch_size: BatchSize | None = None
    """Pairs per step and process."""
    rate: LearningRate | None = None
    """Peak learning rate."""
    weight_decay: WeightDecay | None = None
    """Decoupled, as in AdamW."""
    train_crop: Size | None = None
    """Size of the training crops, as HxW."""
    final_crop: Size | None = None
    """Their size in the last 15 % of the steps, which take half the batch and freeze batch norm."""
    augment: Literal["raft", "none"] = "raft"
    """For a dataset's pairs: RAFT's color jitter, scaling and flips, or only a random crop."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto is mixed precision on a GPU, and float32 elsewhere."""
    validate_every: Steps | None = None
    """Steps between validations. Default: a tenth of them."""
    attack: str | None = None
    """Also train on each pair under this attack: patch, or a built-in one of 'flowsiege perturb'."""
    epsilon: Annotated[Fraction01, AS_TYPED] = 0.01
    """The bound of an Lp-bounded attack, as in 0.01 or 2/255."""
    size: int = Field(100, ge=4, le=2048)
    """The diameter of a patch in pixels."""
    attack_steps: Steps = 5
    """The attack's steps on each training pair."""
    scoring_steps: Steps = 40
    """The steps of the fresh attacks that evaluate the result; a patch gets ten times as many."""

    @model_validator(mode="after")
    def _check_attack_options(self) -> Self:
        unused = self.model_fields_set & {"epsilon", "size", "attack_steps"}
        if not self.attack and unused:
            raise ValueError(f"--{min(unused).replace('_', '-')} is for adversarial training. Give --attack.")
        return self

    @property
    def from_scratch(self) -> bool:
        """Whether the training starts from random weights."""
        return self.weights == "random" or not (self.weights or self.attack)
