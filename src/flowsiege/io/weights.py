"""Reading checkpoints of any nesting, without running code from a pickle."""

import pickle
import re
import warnings
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from flowsiege._utils.files import read_bytes
from flowsiege._utils.memory import is_allocation_failure
from flowsiege.errors import InputError

Container = tuple[str, ...]  # the dictionary keys and list indices that lead to a state dict

MODEL_KEY = "flowsiege_model"
COLLECTIONS = (Mapping, list, tuple)
# Scripts store their arguments, and metrics and patches as NumPy objects. These only build data.
_BUILDERS = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": np.zeros(1).__reduce__()[0]}
PLAIN_DATA: list[Any] = [
    *(
        (builder, f"numpy.{old}core.multiarray.{name}")
        for name, builder in _BUILDERS.items()
        for old in ("", "_")
    ),
    Namespace,
    np.ndarray,
    np.dtype,
    np.dtypes.Float64DType,
    np.dtypes.Float32DType,
    np.dtypes.Int64DType,
]


def read_tensors(path: Path) -> Any:
    """Return the content of the safetensors or `torch.save` file at `path`, on the CPU."""
    header = read_bytes(path, 256)
    if header.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise InputError(f"{path} is a web page, not a checkpoint. Download the file itself again.")
    if header.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not a checkpoint. Run 'git lfs pull'.")
    try:
        if _is_safetensors(header):
            return safetensors.torch.load_file(path)
        with (
            torch.serialization.safe_globals(PLAIN_DATA),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        if is_allocation_failure(error):
            raise InputError(f"There is not enough memory to read {path}.") from error
        if isinstance(error, pickle.UnpicklingError) and (kind := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise InputError(
                f"{path} holds Python objects such as {kind[1]}, and loading those could run code. "
                "If you trust it, open it with torch.load(FILE, weights_only=False), and torch.save only its "
                "state_dict."
            ) from error
        if "not in the zipfile format" in str(error) and header.startswith(b"\x80"):
            raise InputError(
                f"{path} has torch's older format, which torch {torch.__version__} opens only unsafely. "
                'Install an earlier one: pip install "torch<2.16".'
            ) from error
        raise InputError(f"{path} is cut off, or is not a checkpoint. Download it again.") from error


def _is_safetensors(header: bytes) -> bool:
    return header[8:10] == b'{"'


def encode_weights(state: Mapping[str, Tensor], model: str, trained_on: Iterable[str] = ()) -> bytes:
    """Return the content of a safetensors file.

    Args:
        state: The weights.
        model: The network's name and options, which the shapes do not determine.
        trained_on: The training record.
    """
    tensors = {key: tensor.detach().cpu().clone().contiguous() for key, tensor in state.items()}
    # As one entry, because safetensors writes several in any order.
    return safetensors.torch.save(tensors, {MODEL_KEY: "\n".join([model, *sorted(trained_on)])})


def read_training_metadata(path: Path) -> tuple[str, frozenset[str]]:
    """Return the model and the training record that `encode_weights` stored in `path`, or empty ones."""
    if not (path.is_file() and _is_safetensors(read_bytes(path, 10))):
        return "", frozenset()
    with safetensors.safe_open(path, "pt") as file:
        model, *pairs = (file.metadata() or {}).get(MODEL_KEY, "").split("\n")
    return model, frozenset(pairs)


def collect_state_dicts(content: Any) -> dict[Container, dict[str, Tensor]]:
    """Return the tensors in each nested dictionary or list of a checkpoint's `content`, outermost first."""
    state_dicts: dict[Container, dict[str, Tensor]] = defaultdict(dict)
    queue: deque[tuple[Container, Any]] = deque([((), content)] if isinstance(content, COLLECTIONS) else [])
    visited: set[int] = set()  # a pickle may hold reference cycles
    while queue:
        container, node = queue.popleft()
        is_new = id(node) not in visited
        visited.add(id(node))
        items = node.items() if isinstance(node, Mapping) else enumerate(node)
        for key, value in items:
            if isinstance(value, Tensor):
                state_dicts[container][str(key)] = value
            elif is_new and isinstance(value, COLLECTIONS):
                queue.append(((*container, str(key)), value))
    return dict(state_dicts)
