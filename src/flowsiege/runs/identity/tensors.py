"""Hashes of patches and perturbations, by their values alone."""

import hashlib

from torch import Tensor

from flowsiege.io.images import to_uint8
from flowsiege.io.perturbations import encode_perturbation


def hash_patch(patch: Tensor) -> str:
    """Return the SHA-256 of a (4,h,w) `patch`, rounded to 8 bits."""
    pixels = to_uint8(patch)
    return hashlib.sha256(str(pixels.shape).encode() + pixels.tobytes()).hexdigest()


def hash_perturbation(perturbation: Tensor) -> str:
    """Return the SHA-256 of a (2,3,H,W) `perturbation`."""
    return hashlib.sha256(encode_perturbation(perturbation)).hexdigest()


def hash_tensor(tensor: Tensor) -> str:
    """Return the SHA-256 of the shape and the values of a CPU `tensor`."""
    return hashlib.sha256(str(tuple(tensor.shape)).encode() + tensor.numpy().tobytes()).hexdigest()
