"""The entries of a cache key that identify the networks and defenses under test."""

from functools import partial
from typing import Any

import torch
from torch import nn

from flowsiege._utils.module_state import preserve_state
from flowsiege.defenses.defended import Defended
from flowsiege.diagnostics.attack_plan import AttackPlan, resize_frames
from flowsiege.diagnostics.components import probe_components
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.models.base import FlowModel
from flowsiege.runs.cache_key import BEHAVIOR
from flowsiege.runs.identity.behavior import Probe, probe_behavior
from flowsiege.runs.identity.modules import ModuleIdentity, combine_identities, identify_module, is_custom
from flowsiege.structures.batch import Batch


def identify_setup(setup: EvaluationSetup, pair: Batch, attack: AttackPlan | None = None) -> dict[str, Any]:
    """Return hashes of the weights and code; for custom code and Python objects, also their behavior.

    Args:
        setup: The networks and defenses, after `check_models`.
        pair: The first evaluated pair, on the setup's device.
        attack: The optimization that follows, if any. The gradients that it uses are recorded too.
    """
    parts = [setup.network, *setup.others, *setup.defenses]

    def identify_parts() -> list[ModuleIdentity]:
        return [identify_module(part, is_python_object=setup.has_python_objects) for part in parts]

    entries: dict[str, Any] = {"receptive_field": field} if (field := setup.network.receptive_field) else {}
    entries |= setup.components.hashes
    if not (setup.has_python_objects or "components_sha256" in entries or any(map(is_custom, parts))):
        return combine_identities(identify_parts()) | entries
    probes = _list_probes(setup, pair, attack)
    with preserve_state(nn.ModuleList(parts)):
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for probe in probes:  # fills the caches that a module may hold from earlier calls
                probe.model.compute_flow(probe.pair.frame1, probe.pair.frame2)
        before = identify_parts()
        behavior = probe_behavior(probes, partial(probe_components, setup.components, pair))
        after = identify_parts()
    # An attribute that a call changes is a counter or a log, and would never compare equal.
    state_names = {
        name
        for earlier, later in zip(before, after, strict=True)
        for name, _ in earlier.code.items() ^ later.code.items()
    }
    return combine_identities(before, state_names) | entries | {BEHAVIOR: behavior}


def _list_probes(setup: EvaluationSetup, pair: Batch, attack: AttackPlan | None) -> list[Probe]:
    models = [*(target.model for target in setup.targets), *setup.others]
    probes = [Probe(model, pair, with_gradient=False) for model in models]
    if attack and attack.uses_gradient:
        training_pair = resize_frames(pair, attack.size or pair.size)
        defended: list[FlowModel] = [Defended(attack.network, defense) for defense in attack.defenses]
        probes += [Probe(model, training_pair, with_gradient=True) for model in defended or [attack.network]]
    return probes
