"""What several test files need: reference material, small frames and small networks."""

import json
import time
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from flowsiege._utils.seeding import create_generator
from flowsiege.datasets.scenes import generate_scene

SHARED = Path(__file__).resolve().parents[2] / "shared"
QUICK_OPTIONS = {
    "size": 16,
    "steps": 6,
    "crop": "64x128",
    "train_crop": "64x128",
    "limit": 2,
    "placements": 1,
}


def get_shared_path(name):
    if not (SHARED / name).exists():
        pytest.skip(f"reference material ../shared/{name} is absent")
    return SHARED / name


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition was not met before the timeout"
        time.sleep(0.05)


def load_golden(name):
    return {
        key: torch.from_numpy(array) for key, array in np.load(get_shared_path(f"golden/{name}.npz")).items()
    }


def create_golden_weights(name):
    """Build weights by the rule in the golden directory's README."""
    entry = json.loads(get_shared_path("golden/manifest.json").read_text())["networks"][name]
    state = {}
    for key, shape in json.loads(get_shared_path(f"golden/{entry['keys']}").read_text()).items():
        plain = key.removeprefix("module.").replace(".downsample.1.", ".norm3.")
        raw = np.random.PCG64(zlib.crc32(plain.encode())).random_raw(int(np.prod(shape)))
        draws = ((raw >> np.uint64(11)) * 2.0**-52 - 1).reshape(shape)
        if plain.endswith("num_batches_tracked"):
            state[key] = torch.tensor(0)
            continue
        if len(shape) == 4:
            gain = np.prod([gain for text, gain in entry["gains"].items() if text in plain])
            values = draws * (gain * np.sqrt(6 / np.prod(shape[1:])))
        else:
            values = 1 + 0.25 * draws if plain.endswith((".weight", ".running_var")) else 0.05 * draws
        state[key] = torch.from_numpy(values.astype(np.float32))
    return state


def compute_relative_error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


def convert_to_frames(image):
    return torch.as_tensor(image).permute(2, 0, 1)[None].contiguous() / 255


def create_scene(seed=0, size=(64, 96)):
    """Two 8-bit RGB frames and their flow."""
    return generate_scene(create_generator("test", seed), *size)


def create_frames(seed=0, size=(64, 96), count=1):
    scenes = [create_scene(seed + n, size) for n in range(count)]
    return tuple(torch.cat([convert_to_frames(s[k]) for s in scenes]) for k in (0, 1))


def save_image(path, rgb):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix.lower(), rgb[..., ::-1])[1].tobytes())
    return path


def write_frame_directory(directory, names, size=(64, 96)):
    for name in names:
        save_image(directory / name, create_scene(zlib.crc32(str(directory / name).encode()), size)[0])
    return directory


def write_kitti_directory(root, scenes=3, size=(64, 96), camera="image_2"):
    for number in range(scenes):
        first, second, flow = create_scene(number, size)
        save_image(root / f"training/{camera}/{number:06d}_10.png", first)
        save_image(root / f"training/{camera}/{number:06d}_11.png", second)
        levels = np.dstack([np.rint(flow * 64 + 32768).clip(0, 65535), np.ones(size)]).astype(np.uint16)
        save_image(root / f"training/flow_occ/{number:06d}_10.png", levels)
    return root


class TinyNet(nn.Module):
    """A user's network: a plain module whose flow depends on the whole frame."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.conv = nn.Conv2d(6, 2, 5, padding=2)

    def forward(self, frame1, frame2):
        local = self.conv(torch.cat([frame1, frame2], 1))
        return local + 200 * local.mean((2, 3), keepdim=True)


class Wrapper(nn.Module):
    """A user's module around a built-in defense."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, frames):
        return self.inner(frames)
