"""Universal perturbations on disk: (2,3,H,W) offsets to two frames in [0,1]."""

from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowsiege._utils.files import read_bytes
from flowsiege.errors import InputError
from flowsiege.io.flows import read_array
from flowsiege.io.images import check_pixels
from flowsiege.io.training_records import (
    attach_training_record,
    compress_record,
    decompress_record,
    get_training_record,
)
from flowsiege.io.weights import read_tensors

RECORD_MARKER = b"\nflowsiege training record\n"


def read_perturbation(path: Path) -> Tensor:
    """Read a .npy array or a `torch.save` of a tensor at `path`; a single (3,H,W) serves both frames.

    The file's training record is attached to the returned (2,3,H,W) tensor.
    """
    stored = read_array(path) if path.suffix.lower() == ".npy" else read_tensors(path)
    shape = tuple(getattr(stored, "shape", ()))
    if shape[:-2] not in ((3,), (1, 3), (2, 3), (1, 2, 3)):
        raise InputError(f"{path} holds no perturbation: its shape is {shape}, not (2,3,H,W) or (3,H,W).")
    check_pixels(shape[-2], shape[-1], path)
    perturbation = (
        stored.detach().float()
        if isinstance(stored, Tensor)
        else torch.from_numpy(np.array(stored, np.float32))
    )
    if not perturbation.abs().max() <= 1:
        raise InputError(
            f"{path} reaches {perturbation.abs().max():.3g}, but colors run from 0 to 1. Divide it by 255."
        )
    _, marker, payload = read_bytes(path).rpartition(RECORD_MARKER)
    record = decompress_record(payload, path) if marker else frozenset()
    return attach_training_record(perturbation.reshape(-1, *shape[-3:]).expand(2, -1, -1, -1), record)


def encode_perturbation(perturbation: Tensor) -> bytes:
    """Return a .npy file of the values of (2,3,H,W) `perturbation` alone."""
    content = BytesIO()
    np.save(content, perturbation.detach().cpu().contiguous().numpy())
    return content.getvalue()


def encode_perturbation_file(perturbation: Tensor) -> bytes:
    """Return a .npy file of `perturbation`. Its training record follows the array, where NumPy ignores it."""
    content, record = encode_perturbation(perturbation), get_training_record(perturbation)
    return content + RECORD_MARKER + compress_record(record) if record else content
