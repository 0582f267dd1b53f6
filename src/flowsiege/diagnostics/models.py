"""The checks of users' networks and defenses that precede a run."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from flowsiege._utils.custom_code import convert_exceptions, is_built_in
from flowsiege._utils.module_state import preserve_state
from flowsiege._utils.progress import log_message
from flowsiege._utils.seeding import seed_torch
from flowsiege.defenses.base import overrides_method
from flowsiege.defenses.custom import ForeignPreprocessing
from flowsiege.diagnostics.attack_plan import AttackPlan, resize_frames
from flowsiege.diagnostics.bpda import configure_bpda
from flowsiege.diagnostics.conventions import check_convention
from flowsiege.diagnostics.gradients import check_network_gradient, run_backward_passes
from flowsiege.diagnostics.probes import create_attacked_pair
from flowsiege.diagnostics.state import check_repeatability
from flowsiege.errors import InputError
from flowsiege.evaluation.setup import DefendedModel, EvaluationSetup
from flowsiege.models.base import FlowModel
from flowsiege.models.ensemble import Ensemble
from flowsiege.models.foreign import Foreign
from flowsiege.structures.batch import Batch
from flowsiege.structures.diagnostic import Diagnostic


@torch.no_grad()
def check_models(
    setup: EvaluationSetup, pair: Batch, *, quiet: bool, attack: AttackPlan | None = None
) -> list[Diagnostic]:
    """Test custom networks and defenses, and enable BPDA where a defense needs it.

    Args:
        setup: The networks and defenses. Built-in ones are only checked for their memory requirement.
        pair: The first evaluated pair, on `setup.device`.
        quiet: Do not log the diagnostics.
        attack: The optimization that follows, if any. Gradients are checked only if it uses them.

    Returns:
        The models' own caveats, then the diagnostics of these checks.

    Raises:
        InputError: If users' code fails, or a defense returns invalid frames.
    """
    models = [*(target.model for target in setup.targets), *setup.others]
    # Evaluation batches the placements of a patch on every device but the CPU.
    uses_batches = setup.device.type != "cpu" or (attack is not None and attack.batch_size > 1)
    diagnostics: list[Diagnostic] = []
    with seed_torch(0):
        for model in models:
            with preserve_state(model):
                model.check_input(pair.frame1, gradient=False)
        for network in setup.network, *setup.others:
            diagnostics += _check_network(network, pair, uses_batches=uses_batches)
        is_repeatable = all(diagnostic.severity != "error" for diagnostic in diagnostics)
        for target in setup.targets:
            diagnostics += _check_defense(target, pair, is_network_repeatable=is_repeatable)
        if attack:
            diagnostics += _check_attack(setup, pair, attack)
    diagnostics = list(dict.fromkeys(diagnostics))
    for diagnostic in diagnostics:
        log_message(f"Warning: {diagnostic.message}", quiet=quiet)
    return [caveat for model in models for caveat in model.caveats] + diagnostics


def _check_network(network: FlowModel, pair: Batch, *, uses_batches: bool) -> Iterator[Diagnostic]:
    if is_built_in(network):
        return
    with convert_exceptions(_describe_failure(network, pair)):
        if diagnostic := check_repeatability(network, network, pair, checks_batches=uses_batches):
            yield diagnostic
        has_random_weights = any(caveat.code == "random-weights" for caveat in network.caveats)
        if isinstance(network, Foreign) and not has_random_weights:
            with preserve_state(network):
                message = check_convention(network, pair.size, pair.frame1.device)
            if message:
                yield Diagnostic("flow-convention", "warning", message)


def _check_defense(
    target: DefendedModel, pair: Batch, *, is_network_repeatable: bool
) -> Iterator[Diagnostic]:
    defense = target.defense
    if defense is None or is_built_in(defense):
        return
    with convert_exceptions(_describe_failure(target.model, pair)):
        diagnostic = check_repeatability(defense, defense.pair, pair, checks_batches=False)
        if diagnostic is None and is_network_repeatable and _has_custom_around(target):
            diagnostic = check_repeatability(target.model, target.model, pair, checks_batches=False)
    if diagnostic:
        yield replace(diagnostic, defense=target.label)


def _has_custom_around(target: DefendedModel) -> bool:
    """Return whether a user's code in the target's defense acts inside the network."""
    adapters = [part for part in target.model.modules() if isinstance(part, ForeignPreprocessing)]
    return any(overrides_method(part, "around") for adapter in adapters for part in adapter.module.modules())


def _check_attack(setup: EvaluationSetup, pair: Batch, attack: AttackPlan) -> list[Diagnostic]:
    """Make each kind of call that the attack and its report make, on frames that resemble attacked ones."""
    networks = attack.network.members if isinstance(attack.network, Ensemble) else [attack.network]
    targets = [target for target in setup.targets if target.defense and not is_built_in(target.defense)]
    if not targets and all(map(is_built_in, networks)):
        return []
    if attack.patch_size:
        attacked = create_attacked_pair(pair, attack.patch_size)
        for target in targets:
            with preserve_state(target.model):
                compute_checked_flow(target.model, attacked)
                target.model.suspected(attacked.frame1)
    if not attack.uses_gradient:
        return []
    attacked = create_attacked_pair(resize_frames(pair, attack.size or pair.size), attack.patch_size)
    batch = Batch.concatenate_batches([attacked] * attack.batch_size)
    diagnostics = []
    for network in networks:
        if not is_built_in(network):
            diagnostics += configure_bpda(network, batch)  # it may be a `Defended`
            if diagnostic := check_network_gradient(network, batch):
                diagnostics.append(diagnostic)
    is_network_detached = any(diagnostic.severity == "error" for diagnostic in diagnostics)
    for target in targets:
        if target.defense is None or target.defense not in attack.defenses:
            continue
        found = configure_bpda(target.defense, batch)
        defended = target.replace_network(attack.network)
        if _has_custom_around(defended) and not is_network_detached:
            if diagnostic := check_network_gradient(defended.model, batch):
                found.append(diagnostic)
        else:
            run_backward_passes(defended.model, batch)
        diagnostics += [replace(diagnostic, defense=target.label) for diagnostic in found]
    return diagnostics


def _describe_failure(model: FlowModel, pair: Batch) -> str:
    return f"{model.name} failed on frames of {pair.size[0]}x{pair.size[1]}"


def compute_checked_flow(model: FlowModel, pair: Batch) -> Tensor:
    """Return the (B,2,H,W) flow of `model` for `pair`, and raise `InputError` if users' code fails."""
    if is_built_in(model):
        return model(pair.frame1, pair.frame2)
    with convert_exceptions(_describe_failure(model, pair)):
        return model(pair.frame1, pair.frame2)


def require_finite_flow(flow: Tensor, model: FlowModel, pair: Batch) -> Tensor:
    """Return `flow`, which `model` computed for `pair`, or raise `InputError` if it has NaN or infinity."""
    if invalid_count := int((~flow.isfinite()).any(-3).sum()):
        raise InputError(
            f"The flow of {model.name} is NaN or infinite at {invalid_count} pixel(s) of pair {pair.ids[0]}. "
            "Check its weights and input_range."
        )
    return flow
