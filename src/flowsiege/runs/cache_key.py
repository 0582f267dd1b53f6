"""The cache key: all that decides a result. Runs, sweeps, `flow` and `report` compare it in this one way."""

import hashlib
import json
import math
from typing import Any

from flowsiege.config.base import RunConfig

METHODS_VERSION = 8  # raise it when the same settings come to give other results
BEHAVIOR = "behavior"  # the one entry that is compared with a tolerance
SAME_PLATFORM_TOLERANCE, OTHER_PLATFORM_TOLERANCE = 1e-4, 2e-2  # relative L2 distance
NOISE_FACTOR = 8
HASH_DESCRIPTIONS = {
    "weights_sha256": "the network's weights",
    "other_weights_sha256": "the weights of a defense or of another network",
    "source_sha256": "the source files of the network or defense",
    "code_sha256": "the code, attributes or packages of the network or defense",
    "data_fingerprint": "the evaluated data",
    "train_data_fingerprint": "the training data",
    "patch_sha256": "the patch",
    "perturbation_sha256": "the perturbation",
    "training_records_sha256": "the record of the training frames",
    "target_sha256": "the target flow",
    "mask_sha256": "the mask",
    "region_sha256": "the region",
    "shape_sha256": "the patch's shape",
    "component_sources_sha256": "the source files of a loss, metric, transform, attack or threat model",
    "components_sha256": "a custom loss, metric, transform, attack or threat model",
}

CacheKey = dict[str, Any]


def build_cache_key(config: RunConfig, inputs: dict[str, Any]) -> CacheKey:
    """Return the key of a resolved `config`; `inputs` identifies by content what it only names."""
    settings = config.model_dump(mode="json", exclude=config.incidental)
    return json.loads(json.dumps({"command": config.command, "methods": METHODS_VERSION} | settings | inputs))


def hash_json(value: Any) -> str:
    """Return the SHA-256 of a JSON `value`, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_cache_key(key: CacheKey) -> str:
    """Return the SHA-256 of the entries of `key` that are compared exactly."""
    return hash_json({name: value for name, value in key.items() if name != BEHAVIOR})


def find_difference(stored: CacheKey, current: CacheKey) -> str | None:
    """Return a clause that names the first difference between the keys `stored` and `current`, or None."""
    if stored.get("methods") != current.get("methods"):
        return "another version of flowsiege made it, with other methods"
    for name in current | stored:
        if name != BEHAVIOR and stored.get(name) != current.get(name):
            if name in HASH_DESCRIPTIONS:
                return f"{HASH_DESCRIPTIONS[name]} changed"
            return f"{name} was {stored.get(name)}, and is now {current.get(name)}"
    if not is_same_behavior(stored.get(BEHAVIOR), current.get(BEHAVIOR)):
        return "its network, defense or other custom code gave another flow or gradient"
    return None


def is_same_behavior(stored: dict[str, Any] | None, current: dict[str, Any] | None) -> bool:
    """Return whether `stored` and `current`, from `probe_behavior`, differ by no more than rounding."""
    if stored is None or current is None:
        return stored is current
    if stored["sketches"].keys() != current["sketches"].keys():
        return False
    is_same_platform = stored["platform"] is not None and stored["platform"] == current["platform"]
    tolerance = SAME_PLATFORM_TOLERANCE if is_same_platform else OTHER_PLATFORM_TOLERANCE
    for name, sketch in current["sketches"].items():
        noise = min(stored["noise"][name], current["noise"][name])
        if (
            math.dist(stored["sketches"][name], sketch)
            > tolerance * math.hypot(*sketch) + NOISE_FACTOR * noise
        ):
            return False
    return True
