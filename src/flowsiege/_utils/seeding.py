"""Randomness as a pure function of its purpose, so that a resumed run repeats exactly."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock

import numpy as np
import torch

# Keeps the saving and restoring of global generators properly nested when prefetching threads do it too.
_GLOBAL_STATE_LOCK = RLock()


def create_generator(*key: int | str) -> np.random.Generator:
    """Return the generator that belongs to a `key` such as (seed, "pose", sample id, step)."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest[:16], "little"))


@contextmanager
def seed_torch(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators for the CPU and for `device` with `seed`, and restore them on exit."""
    is_gpu = device is not None and device.type == "cuda"
    stack = ExitStack()
    try:
        with _GLOBAL_STATE_LOCK:
            stack.enter_context(torch.random.fork_rng(devices=[device] if is_gpu else []))
            torch.default_generator.manual_seed(seed)
            if is_gpu:
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(seed)
        yield
    finally:
        with _GLOBAL_STATE_LOCK:
            stack.close()


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the generators of `random`, NumPy and torch's CPU with a 32-bit `seed`; restore them on exit."""
    with _GLOBAL_STATE_LOCK, seed_torch(seed), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        yield


def encode_global_random_state() -> bytes:
    """Return the state of the generators that `seed_global_generators` seeds, for comparison."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
