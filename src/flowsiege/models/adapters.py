"""Adapters for external networks: `module:callable`, entry points and `ptlflow:NAME`."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from pydantic import ConfigDict, Field, field_validator
from torch import Tensor

from flowsiege._utils.plugins import build_module, describe_exception, import_plugin
from flowsiege._utils.settings import Settings
from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.models.base import FlowModel
from flowsiege.models.foreign import Channels, Foreign, InputRange
from flowsiege.models.published import Published, create_hub_record
from flowsiege.models.registry import Network

# ptlflow requires opencv-python, which would overwrite the cv2 of opencv-python-headless.
PTLFLOW_INSTALL_COMMAND = 'pip install ".[ptlflow]" && pip install --no-deps ptlflow==0.4.2'
PTLFLOW_TILE_OVERLAP = 20  # pixels; `min_overlap` of ptlflow's `compute_grid_indices`
MAX_ITERATIONS = 1000


class ForeignOptions(Settings):
    """The options of `Foreign` that may follow a user's network in its name."""

    model_config = ConfigDict(extra="allow")  # the callable's arguments

    input_range: InputRange = "0..1"
    channels: Channels = "rgb"
    size_multiple: int = Field(1, ge=1, le=1024)
    smallest_side: int = Field(1, ge=1, le=4096)


class PtlflowOptions(Settings):
    """The options of a ptlflow network."""

    iterations: str | None = Field(None, coerce_numbers_to_str=True)  # 12, or one count per scale: 4-6-5-10

    @field_validator("iterations")
    @classmethod
    def _check_iterations(cls, text: str | None) -> str | None:
        counts = [] if text is None else text.split("-")
        if not all(count.isdecimal() and 1 <= int(count) <= MAX_ITERATIONS for count in counts):
            raise ValueError(f"give a count from 1 to {MAX_ITERATIONS}, or one per scale, as in 4-6-5-10")
        return text


def create_callable_network(reference: str) -> Network:
    """Return the registry entry for `reference`, which is `MODULE:NAME` or `FILE.py:NAME`."""
    plugin = import_plugin(reference)

    def build_model(**options: Any) -> FlowModel:
        adapter_fields = ForeignOptions.model_fields
        module_options = {key: options.pop(key) for key in options.keys() - adapter_fields}
        module = build_module(reference, plugin, module_options, adapter_fields)
        if isinstance(module, FlowModel) and options == ForeignOptions().model_dump():
            return module
        return Foreign(module, **options)

    return Network(reference, build_model, ForeignOptions, needs_weights=False)


class Ptlflow(Foreign):
    """ptlflow's networks take a dictionary, with both frames in one BGR tensor."""

    def call_module(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        module: Any = self.module
        inputs = {"images": torch.stack([frame1, frame2], 1)}
        if not self._has_invalid_tiling(*frame1.shape[-2:]):
            return module(inputs)["flows"][:, 0]
        module.use_tile_input = False
        try:
            return module(inputs)["flows"][:, 0]
        finally:
            module.use_tile_input = True

    def _has_invalid_tiling(self, height: int, width: int) -> bool:
        """Return whether FlowFormer or MatchFlow would put a tile outside frames of this size, and raise."""
        tile_size = getattr(self.module, "train_size", None)
        if not getattr(self.module, "use_tile_input", False) or tile_size is None:
            return False
        padded_size = max(height, getattr(self.module, "tile_height", 0)), width
        for side, tile_side in zip(padded_size, tile_size, strict=True):
            # Only the last tile is aligned with the border.
            offsets = range(0, side, tile_side - PTLFLOW_TILE_OVERLAP)[:-1]
            if max(offsets, default=0) + tile_side > side:
                return True
        return False

    def apply_hyperparameters(self, stored: dict[str, Any]) -> None:
        """Apply the hyperparameters `stored` in a ptlflow checkpoint; some networks tile by them."""
        module: Any = self.module
        for name in stored.keys() & {"train_size", "train_avg_length"}:
            setattr(module, name, stored[name])
        for name, value in (stored.get("extra_params") or {}).items():
            module.add_extra_param(name, value)


def create_ptlflow_network(name: str) -> tuple[Network, dict[str, Published]]:
    """Return ptlflow's network `name` and its checkpoints. Only one trained on Things is a default."""
    try:
        import ptlflow
    except ImportError as error:
        raise InputError(
            f"ptlflow cannot be imported: {describe_exception(error)} Install it from flowsiege's source "
            f"directory with: {PTLFLOW_INSTALL_COMMAND}"
        ) from error
    if name not in ptlflow.get_model_names():
        raise create_unknown_name_error("ptlflow network", name, ptlflow.get_model_names())
    model_class = ptlflow.get_model_reference(name)

    parameters = inspect.signature(model_class).parameters

    def build_model(iterations: str | None = None) -> FlowModel:
        arguments: dict[str, Any] = {}
        if "alternate_corr" in parameters:
            arguments["alternate_corr"] = False  # its CUDA extension passes no gradient
        if iterations:
            if "iters" not in parameters:
                raise InputError(f"ptlflow's {name} has no iterations. Omit that setting.")
            arguments["iters"] = _parse_iterations(iterations, parameters["iters"].default, name)
        return Ptlflow(model_class(**arguments), channels="bgr", smallest_side=128)

    urls = getattr(model_class, "pretrained_checkpoints", {})
    records = {}
    for key in sorted(urls, key=lambda key: key != "things"):
        record = create_hub_record(f"ptlflow:{name}", urls[key], "see ptlflow's page on it", {})
        # VideoFlow appends the crop size: things_288960.
        records[key] = replace(record, allows_default=re.fullmatch(r"things(_\d+)?", key) is not None)
    return Network(name, build_model, PtlflowOptions), records


def _parse_iterations(text: str, default: int | Sequence[int], name: str) -> int | list[int]:
    """Return `iters` in the form of the network's `default`. A single count applies to every scale."""
    counts = [int(count) for count in text.split("-")]
    scale_count = len(default) if isinstance(default, Sequence) else 1
    if len(counts) not in (1, scale_count):
        raise InputError(
            f"iterations={text} has {len(counts)} counts, but ptlflow's {name} takes {scale_count}."
        )
    if not isinstance(default, Sequence):
        return counts[0]
    return counts * scale_count if len(counts) == 1 else counts
