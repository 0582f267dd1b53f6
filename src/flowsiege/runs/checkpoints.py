"""Nested state in one safetensors file: tensors as tensors, the rest as JSON, no pickle."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from flowsiege._utils.files import read_bytes
from flowsiege.errors import InputError


def encode_state(state: Any) -> bytes:
    """Return `state`, which nests dictionaries, sequences, tensors and JSON values, as a file's content."""
    tensors: dict[str, torch.Tensor] = {}

    def pack_value(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            name = str(len(tensors))
            tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            return {"tensor": name}
        if isinstance(value, dict):  # as pairs, because optimizers use integer keys
            return {"items": [[key, pack_value(item)] for key, item in value.items()]}
        return [pack_value(item) for item in value] if isinstance(value, list | tuple) else value

    structure = bytearray(json.dumps(pack_value(state)).encode())
    tensors["structure"] = torch.frombuffer(structure, dtype=torch.uint8)
    return safetensors.torch.save(tensors | {"checksum": _compute_checksum(tensors)})


def _compute_checksum(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return torch.frombuffer(bytearray(digest.digest()), dtype=torch.uint8)


def load_state(path: Path) -> Any:
    """Return the state in the file `path`. Raise `InputError` if it is damaged."""
    try:
        return decode_state(read_bytes(path))
    except (SafetensorError, KeyError, RuntimeError) as error:
        # Later checkpoints were computed from this one, so they cannot be kept without it.
        raise InputError(
            f"{path} is damaged, or was written by a version of flowsiege without checksums. Nothing was "
            f"changed. Delete {path.parent} to start again."
        ) from error


def decode_state(content: bytes) -> Any:
    """Return the state that `encode_state` turned into `content`. Tuples become lists."""
    tensors = safetensors.torch.load(content)
    if not tensors.pop("checksum").equal(_compute_checksum(tensors)):
        raise SafetensorError("checksum mismatch")

    def unpack_value(value: Any) -> Any:
        if isinstance(value, dict):
            if "tensor" in value:
                return tensors[value["tensor"]].clone()
            return {key: unpack_value(item) for key, item in value["items"]}
        return [unpack_value(item) for item in value] if isinstance(value, list) else value

    return unpack_value(json.loads(tensors["structure"].numpy().tobytes()))


def merge_states(states: list[Any]) -> Any:
    """Return the merged `states` of consecutive shards: sequences are concatenated, and counts are added.

    Tensors of unequal shapes are example images, of which the first is kept.
    """
    first = states[0]
    if len(states) == 1:
        return first
    if isinstance(first, dict):
        return {key: merge_states([state[key] for state in states]) for key in first}
    if isinstance(first, torch.Tensor):
        return torch.cat(states) if all(t.shape[1:] == first.shape[1:] for t in states) else first
    return [item for state in states for item in state] if isinstance(first, list) else sum(states)
