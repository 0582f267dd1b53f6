# Written by `python docs/commands.py`.
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn
from torch.utils.data import Dataset

from flowsiege.datasets.pairs import Pairs
from flowsiege.runs.comparison import Comparison
from flowsiege.runs.record import Result
from flowsiege.threat_models.base import ThreatModel

def audit(
    model: str | nn.Module = "flownetc-compact",
    *,
    weights: str | Path | None = None,
    device: str | None = None,
    quiet: bool = False,
    tf32: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    report: bool = True,
    data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    truth: Literal["occ", "noc"] = "occ",
    crop: str | tuple[int, int] | None = None,
    resize: str | tuple[int, int] | None = None,
    limit: int | None = None,
    every: int = 1,
    metrics: Mapping[str, str | Callable[..., Any]]
    | Sequence[str | Callable[..., Any]]
    | str
    | Callable[..., Any] = (),
    save: Sequence[Literal["flows", "poses", "frames"]] | Literal["flows", "poses", "frames"] = (),
    patch_area: Literal["left-out", "scored"] = "left-out",
    motion: Literal["static", "random", "realistic"] = "static",
    raw_data: str | Path | None = None,
    mapping: str | Path | None = None,
    placements: int = 4,
    copies: int = 1,
    opacity: float = 1.0,
    train_data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    keep_overlap: bool = False,
    size: int | str | tuple[int, int] | None = None,
    shape: str | Path | Tensor | None = None,
    steps: int | None = None,
    recipe: Literal["auto", "thesis", "blind"] = "auto",
    train_crop: str | tuple[int, int] | None = None,
    batch_size: int = 1,
    steps_per_pair: int | None = None,
    loss: str | Callable[..., Any] | None = None,
    update: Literal["clipped", "sign", "adam", "normalized-adam"] | None = None,
    rate: float | None = None,
    clip: float | None = None,
    variable: Literal["clip", "tanh", "pyramid", "smooth"] | None = None,
    smoothness: float | None = None,
    seeds: int = 1,
    rates: Sequence[float] | float = (),
    train_models: Sequence[str | nn.Module] | str | nn.Module = (),
    target: str | Path | Tensor | None = None,
    mask: str | Path | Tensor | tuple[int, int, int, int] | None = None,
    frame_transforms: Sequence[str | Callable[..., Any]] | str | Callable[..., Any] = (),
    region: str | Path | Tensor | tuple[int, int, int, int] | None = None,
    patch_transforms: Sequence[str | Callable[..., Any]] | str | Callable[..., Any] = (),
    position: tuple[int, int] | None = None,
    shift: tuple[int, int] | None = None,
    attacks: Mapping[str, str | Callable[..., Any]]
    | Sequence[str | Callable[..., Any]]
    | str
    | Callable[..., Any] = (),
    per_pair: bool = False,
    defenses: Sequence[str | nn.Module | None] | str | nn.Module | None = ("lgs", "ilp"),
    threats: Sequence[str | ThreatModel] | str | ThreatModel = ("random-pose", "fixed-pose", "moving"),
    skip_blind: bool = False,
    skip_worst: bool = False,
) -> Result:
    """Measure the deviation that a patch causes, without a defense and with each one."""

def patch(
    model: str | nn.Module = "flownetc-compact",
    *,
    weights: str | Path | None = None,
    device: str | None = None,
    quiet: bool = False,
    tf32: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    report: bool = True,
    data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    truth: Literal["occ", "noc"] = "occ",
    crop: str | tuple[int, int] | None = None,
    resize: str | tuple[int, int] | None = None,
    limit: int | None = None,
    every: int = 1,
    metrics: Mapping[str, str | Callable[..., Any]]
    | Sequence[str | Callable[..., Any]]
    | str
    | Callable[..., Any] = (),
    save: Sequence[Literal["flows", "poses", "frames"]] | Literal["flows", "poses", "frames"] = (),
    patch_area: Literal["left-out", "scored"] = "left-out",
    motion: Literal["static", "random", "realistic"] = "static",
    raw_data: str | Path | None = None,
    mapping: str | Path | None = None,
    placements: int = 4,
    copies: int = 1,
    opacity: float = 1.0,
    train_data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    keep_overlap: bool = False,
    size: int | str | tuple[int, int] | None = None,
    shape: str | Path | Tensor | None = None,
    steps: int | None = None,
    recipe: Literal["auto", "thesis", "blind"] = "auto",
    train_crop: str | tuple[int, int] | None = None,
    batch_size: int = 1,
    steps_per_pair: int | None = None,
    loss: str | Callable[..., Any] | None = None,
    update: Literal["clipped", "sign", "adam", "normalized-adam"] | None = None,
    rate: float | None = None,
    clip: float | None = None,
    variable: Literal["clip", "tanh", "pyramid", "smooth"] | None = None,
    smoothness: float | None = None,
    seeds: int = 1,
    rates: Sequence[float] | float = (),
    train_models: Sequence[str | nn.Module] | str | nn.Module = (),
    target: str | Path | Tensor | None = None,
    mask: str | Path | Tensor | tuple[int, int, int, int] | None = None,
    frame_transforms: Sequence[str | Callable[..., Any]] | str | Callable[..., Any] = (),
    region: str | Path | Tensor | tuple[int, int, int, int] | None = None,
    patch_transforms: Sequence[str | Callable[..., Any]] | str | Callable[..., Any] = (),
    position: tuple[int, int] | None = None,
    shift: tuple[int, int] | None = None,
    attacks: Mapping[str, str | Callable[..., Any]]
    | Sequence[str | Callable[..., Any]]
    | str
    | Callable[..., Any] = (),
    per_pair: bool = False,
    defense: str | nn.Module | None = "none",
    threat: str | ThreatModel | None = None,
) -> Result:
    """Train one patch, through the defense if there is one, evaluate it, and write patch.png."""

def evaluate(
    model: str | nn.Module = "flownetc-compact",
    *,
    weights: str | Path | None = None,
    device: str | None = None,
    quiet: bool = False,
    tf32: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    report: bool = True,
    data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    truth: Literal["occ", "noc"] = "occ",
    crop: str | tuple[int, int] | None = None,
    resize: str | tuple[int, int] | None = None,
    limit: int | None = None,
    every: int = 1,
    metrics: Mapping[str, str | Callable[..., Any]]
    | Sequence[str | Callable[..., Any]]
    | str
    | Callable[..., Any] = (),
    save: Sequence[Literal["flows", "poses", "frames"]] | Literal["flows", "poses", "frames"] = (),
    patch_area: Literal["left-out", "scored"] = "left-out",
    motion: Literal["static", "random", "realistic"] = "static",
    raw_data: str | Path | None = None,
    mapping: str | Path | None = None,
    placements: int = 4,
    copies: int = 1,
    opacity: float = 1.0,
    target: str | Path | Tensor | None = None,
    mask: str | Path | Tensor | tuple[int, int, int, int] | None = None,
    frame_transforms: Sequence[str | Callable[..., Any]] | str | Callable[..., Any] = (),
    region: str | Path | Tensor | tuple[int, int, int, int] | None = None,
    patch_transforms: Sequence[str | Callable[..., Any]] | str | Callable[..., Any] = (),
    position: tuple[int, int] | None = None,
    shift: tuple[int, int] | None = None,
    defense: str | nn.Module | None = "none",
    patch: str | Path | Tensor | None = None,
    threat: Literal["random-pose", "fixed-pose", "moving"] | None = None,
) -> Result:
    """Evaluate a network on clean frames, and under an existing patch."""

def locate(
    model: str | nn.Module = "flownetc-compact",
    *,
    weights: str | Path | None = None,
    device: str | None = None,
    quiet: bool = False,
    tf32: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    report: bool = True,
    data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    truth: Literal["occ", "noc"] = "occ",
    crop: str | tuple[int, int] | None = None,
    resize: str | tuple[int, int] | None = None,
    limit: int | None = None,
    every: int = 1,
    metrics: Mapping[str, str | Callable[..., Any]]
    | Sequence[str | Callable[..., Any]]
    | str
    | Callable[..., Any] = (),
    save: Sequence[Literal["flows", "poses", "frames"]] | Literal["flows", "poses", "frames"] = (),
    patch_area: Literal["left-out", "scored"] = "left-out",
    motion: Literal["static", "random", "realistic"] = "static",
    raw_data: str | Path | None = None,
    mapping: str | Path | None = None,
    defense: str | nn.Module | None = "none",
    stride: int = 25,
    patch: str | Path | Tensor = "stripes",
    search: bool = False,
) -> Result:
    """Map the deviation that a patch causes by its position."""

def patterns(
    model: str | nn.Module = "flownetc-compact",
    *,
    weights: str | Path | None = None,
    device: str | None = None,
    quiet: bool = False,
    tf32: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    report: bool = True,
    data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    truth: Literal["occ", "noc"] = "occ",
    crop: str | tuple[int, int] | None = None,
    resize: str | tuple[int, int] | None = None,
    limit: int | None = None,
    every: int = 1,
    metrics: Mapping[str, str | Callable[..., Any]]
    | Sequence[str | Callable[..., Any]]
    | str
    | Callable[..., Any] = (),
    save: Sequence[Literal["flows", "poses", "frames"]] | Literal["flows", "poses", "frames"] = (),
    patch_area: Literal["left-out", "scored"] = "left-out",
    motion: Literal["static", "random", "realistic"] = "static",
    raw_data: str | Path | None = None,
    mapping: str | Path | None = None,
    defense: str | nn.Module | None = "none",
    stride: int = 50,
    studies: Sequence[Literal["shape", "contrast", "colours", "width", "angle"]]
    | Literal["shape", "contrast", "colours", "width", "angle"] = (
        "shape",
        "contrast",
        "colours",
        "width",
        "angle",
    ),
    size: int = 100,
    whole_grid: bool = False,
) -> Result:
    """Evaluate handcrafted patches by shape, contrast, colors, stripe width and angle."""

def transfer(
    models: Sequence[str | nn.Module] | str | nn.Module = (),
    *,
    device: str | None = None,
    quiet: bool = False,
    tf32: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    report: bool = True,
    data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    truth: Literal["occ", "noc"] = "occ",
    crop: str | tuple[int, int] | None = None,
    resize: str | tuple[int, int] | None = None,
    limit: int | None = None,
    every: int = 1,
    metrics: Mapping[str, str | Callable[..., Any]]
    | Sequence[str | Callable[..., Any]]
    | str
    | Callable[..., Any] = (),
    save: Sequence[Literal["flows", "poses", "frames"]] | Literal["flows", "poses", "frames"] = (),
    patch_area: Literal["left-out", "scored"] = "left-out",
    motion: Literal["static", "random", "realistic"] = "static",
    raw_data: str | Path | None = None,
    mapping: str | Path | None = None,
    placements: int = 4,
    copies: int = 1,
    opacity: float = 1.0,
    train_data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    keep_overlap: bool = False,
    size: int | str | tuple[int, int] | None = None,
    shape: str | Path | Tensor | None = None,
    steps: int | None = None,
    recipe: Literal["auto", "thesis", "blind"] = "auto",
    train_crop: str | tuple[int, int] | None = None,
    batch_size: int = 1,
    steps_per_pair: int | None = None,
    loss: str | Callable[..., Any] | None = None,
    update: Literal["clipped", "sign", "adam", "normalized-adam"] | None = None,
    rate: float | None = None,
    clip: float | None = None,
    variable: Literal["clip", "tanh", "pyramid", "smooth"] | None = None,
    smoothness: float | None = None,
    seeds: int = 1,
    rates: Sequence[float] | float = (),
    defense: str | nn.Module | None = "none",
    together: bool = False,
) -> Result:
    """Train a patch on each of several networks, and evaluate it on all."""

def tune(
    model: str | nn.Module = "flownetc-compact",
    *,
    weights: str | Path | None = None,
    device: str | None = None,
    quiet: bool = False,
    tf32: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    report: bool = True,
    data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    truth: Literal["occ", "noc"] = "occ",
    crop: str | tuple[int, int] | None = None,
    resize: str | tuple[int, int] | None = None,
    limit: int | None = None,
    every: int = 1,
    metrics: Mapping[str, str | Callable[..., Any]]
    | Sequence[str | Callable[..., Any]]
    | str
    | Callable[..., Any] = (),
    save: Sequence[Literal["flows", "poses", "frames"]] | Literal["flows", "poses", "frames"] = (),
    patch_area: Literal["left-out", "scored"] = "left-out",
    motion: Literal["static", "random", "realistic"] = "static",
    raw_data: str | Path | None = None,
    mapping: str | Path | None = None,
    placements: int = 1,
    copies: int = 1,
    opacity: float = 1.0,
    train_data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    keep_overlap: bool = False,
    size: int | str | tuple[int, int] | None = None,
    shape: str | Path | Tensor | None = None,
    steps: int | None = None,
    recipe: Literal["auto", "thesis", "blind"] = "auto",
    train_crop: str | tuple[int, int] | None = None,
    batch_size: int = 1,
    steps_per_pair: int | None = None,
    loss: str | Callable[..., Any] | None = None,
    update: Literal["clipped", "sign", "adam", "normalized-adam"] | None = None,
    rate: float | None = None,
    clip: float | None = None,
    variable: Literal["clip", "tanh", "pyramid", "smooth"] | None = None,
    smoothness: float | None = None,
    seeds: int = 1,
    rates: Sequence[float] | float = (),
    train_models: Sequence[str | nn.Module] | str | nn.Module = (),
    defense: str | nn.Module | None = "lgs",
    patch: str | Path | Tensor | None = None,
    thresholds: Sequence[float] | float = (0.04, 0.08, 0.12, 0.16, 0.24, 0.32, 0.4),
    strengths: Sequence[float] | float = (1.5, 3, 6, 15, 30),
) -> Result:
    """Map the EPE over a defense's threshold and strength, and recommend a setting."""

def inspect(
    model: str | nn.Module = "flownetc-compact",
    *,
    weights: str | Path | None = None,
    device: str | None = None,
    quiet: bool = False,
    tf32: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    report: bool = True,
    data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    truth: Literal["occ", "noc"] = "occ",
    crop: str | tuple[int, int] | None = None,
    resize: str | tuple[int, int] | None = None,
    limit: int | None = None,
    every: int = 1,
    metrics: Mapping[str, str | Callable[..., Any]]
    | Sequence[str | Callable[..., Any]]
    | str
    | Callable[..., Any] = (),
    save: Sequence[Literal["flows", "poses", "frames"]] | Literal["flows", "poses", "frames"] = (),
    patch_area: Literal["left-out", "scored"] = "left-out",
    motion: Literal["static", "random", "realistic"] = "static",
    raw_data: str | Path | None = None,
    mapping: str | Path | None = None,
    placements: int = 1,
    copies: int = 1,
    opacity: float = 1.0,
    defense: str | nn.Module | None = "none",
    patch: str | Path | Tensor = "stripes",
    replace: Sequence[str] | str | None = None,
) -> Result:
    """Show what a patch does inside the network."""

def perturb(
    model: str | nn.Module = "flownetc-compact",
    *,
    weights: str | Path | None = None,
    device: str | None = None,
    quiet: bool = False,
    tf32: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    report: bool = True,
    data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    truth: Literal["occ", "noc"] = "occ",
    crop: str | tuple[int, int] | None = None,
    resize: str | tuple[int, int] | None = None,
    limit: int | None = None,
    every: int = 1,
    metrics: Mapping[str, str | Callable[..., Any]]
    | Sequence[str | Callable[..., Any]]
    | str
    | Callable[..., Any] = (),
    save: Sequence[Literal["flows", "poses", "frames"]] | Literal["flows", "poses", "frames"] = (),
    train_data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    keep_overlap: bool = False,
    target: str | Path | Tensor | None = None,
    mask: str | Path | Tensor | tuple[int, int, int, int] | None = None,
    frame_transforms: Sequence[str | Callable[..., Any]] | str | Callable[..., Any] = (),
    defense: str | nn.Module | None = "none",
    attack: str | Callable[..., Any] = "ifgsm",
    threat: str | ThreatModel | None = None,
    epsilon: Sequence[float | str] | float | str = (),
    steps: int | None = None,
    step_size: float | str | None = None,
    norm: Literal["linf", "l2"] | None = None,
    frames: Literal["both", "first", "second", "shared"] = "both",
    loss: str | Callable[..., Any] = "l2",
    against: Literal["truth", "prediction"] | None = None,
    variable: Literal["clip", "tanh"] | None = None,
    perturbation: str | Path | None = None,
) -> Result:
    """Attack whole frames within one or more Lp bounds."""

def corrupt(
    model: str | nn.Module = "flownetc-compact",
    *,
    weights: str | Path | None = None,
    device: str | None = None,
    quiet: bool = False,
    tf32: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    report: bool = True,
    data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    truth: Literal["occ", "noc"] = "occ",
    crop: str | tuple[int, int] | None = None,
    resize: str | tuple[int, int] | None = None,
    limit: int | None = None,
    every: int = 1,
    metrics: Mapping[str, str | Callable[..., Any]]
    | Sequence[str | Callable[..., Any]]
    | str
    | Callable[..., Any] = (),
    save: Sequence[Literal["flows", "poses", "frames"]] | Literal["flows", "poses", "frames"] = (),
    defense: str | nn.Module | None = "none",
    corruptions: Sequence[
        Literal[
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
    ]
    | Literal[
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
    ] = (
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
    ),
    severities: Sequence[int] | int = (1, 2, 3, 4, 5),
    consistent: bool = False,
) -> Result:
    """Evaluate a network under the common corruptions, by severity."""

def train(
    model: str | nn.Module = "flownetc-compact",
    *,
    weights: str | Path | None = None,
    device: str | None = None,
    quiet: bool = False,
    tf32: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    report: bool = True,
    data: str | Path | Pairs | Dataset[Any] | Sequence[Any] | None = None,
    truth: Literal["occ", "noc"] = "occ",
    crop: str | tuple[int, int] | None = None,
    resize: str | tuple[int, int] | None = None,
    limit: int | None = None,
    every: int = 1,
    metrics: Mapping[str, str | Callable[..., Any]]
    | Sequence[str | Callable[..., Any]]
    | str
    | Callable[..., Any] = (),
    save: Sequence[Literal["flows", "poses", "frames"]] | Literal["flows", "poses", "frames"] = (),
    train_data: Sequence[str | Path | Pairs | Dataset[Any] | Sequence[Any]]
    | str
    | Path
    | Pairs
    | Dataset[Any]
    | Sequence[Any] = (),
    recipe: Literal["quick", "standard"] | None = None,
    stages: Sequence[str] | str = (),
    steps: int | None = None,
    batch_size: int | None = None,
    rate: float | None = None,
    weight_decay: float | None = None,
    train_crop: str | tuple[int, int] | None = None,
    final_crop: str | tuple[int, int] | None = None,
    augment: Literal["raft", "none"] = "raft",
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    validate_every: int | None = None,
    attack: str | None = None,
    epsilon: float | str = 0.01,
    size: int = 100,
    attack_steps: int = 5,
    scoring_steps: int = 40,
) -> Result | None:
    """Train a network or fine-tune it, also adversarially. Under torchrun, only rank 0 has a result."""

def sweep(
    file: str | Path,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    executor: Literal["local", "slurm"] = "local",
    workers: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    slurm: Sequence[str] | str = (),
    wait: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
) -> Comparison:
    """Run the jobs of a sweep that are not done yet. A job that fails is recorded, and stops no other."""

def reproduce(
    name: str = "",
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    executor: Literal["local", "slurm"] = "local",
    workers: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    slurm: Sequence[str] | str = (),
    wait: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    data: str | Path | None = None,
    train_data: str | Path | None = None,
    kitti2012: str | Path | None = None,
    weights: str | Path | None = None,
    download: bool = False,
    quick: bool = False,
) -> Comparison:
    """Repeat one result of the papers, or list the files that it lacks and where to get them."""

def flow(
    first: str | Path | Tensor,
    second: str | Path | Tensor | None = None,
    model: str | nn.Module = "flownetc-compact",
    *,
    weights: str | Path | None = None,
    device: str | None = None,
    quiet: bool = False,
    tf32: bool = False,
    defense: str | nn.Module | None = "none",
    out: str | Path | None = None,
    overwrite: bool = False,
    format: Literal["colour", "flo", "png", "pfm", "flo5", "npy"] = "colour",
    scale: float | None = None,
    limit: int | None = None,
    colour: bool = False,
    crop: str | tuple[int, int] | None = None,
    resize: str | tuple[int, int] | None = None,
) -> Any:
    """Return the (2,H,W) flow of one pair, in pixels; or write that of many pairs to `out`, and return it."""

def defend(
    image: str | Path | Tensor,
    defense: str | nn.Module | None,
    *,
    out: str | Path | None = None,
    maps: str | Path | None = None,
    model: str | nn.Module = "flownetc-compact",
    weights: str | Path | None = None,
    overwrite: bool = False,
) -> Tensor:
    """Return the (3,H,W) frame that a defense passes on."""

def export(patch: str | Path | Tensor, *, width: str, out: str | Path, overwrite: bool = False) -> Path:
    """Write a patch for printing at a physical size, and return the file's path."""

def report(*folders: str | Path, out: str | Path | None = None, overwrite: bool = False) -> Comparison:
    """Compare stored runs on one page, and export the table."""

def list() -> dict[str, dict[str, str]]:
    """Return the networks, weights, defenses, attacks, recipes and kinds of data, each described."""
