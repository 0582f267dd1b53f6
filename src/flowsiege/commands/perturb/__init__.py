"""`flowsiege perturb`: attacks on whole frames, by bound, beside noise of the same size."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from flowsiege._utils.options import split_label, split_reference
from flowsiege.attacks.losses import is_custom_loss
from flowsiege.attacks.registry import PERTURBATION_ATTACKS
from flowsiege.backends.base import run_clean_pass
from flowsiege.commands.base import Command
from flowsiege.commands.perturb.attacker import PairAttacker
from flowsiege.commands.perturb.figures import create_epsilon_charts, create_example_chart
from flowsiege.commands.perturb.universal import create_universal_sampler, train_universal_perturbation
from flowsiege.commands.shared.components import parse_settings
from flowsiege.commands.shared.data import open_evaluation_set, open_training_and_evaluation_sets
from flowsiege.commands.shared.execution import execute_run
from flowsiege.commands.shared.setup import with_setup
from flowsiege.config.perturbations import PerturbConfig
from flowsiege.diagnostics.attack_plan import AttackPlan
from flowsiege.diagnostics.attacks import diagnose_perturbation
from flowsiege.errors import InputError
from flowsiege.evaluation.custom_attacks import diagnose_unused_options
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.io.perturbations import read_perturbation
from flowsiege.reporting.formatting import describe_epe_change, describe_extra_metrics, format_pixels
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.identity.tensors import hash_perturbation
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Result
from flowsiege.runs.tables import describe_defense, format_setting
from flowsiege.structures.diagnostic import Diagnostic
from flowsiege.structures.finding import Finding

UNIVERSAL_SIZE = "256x640"  # of Schrodi et al. 2022; real frames differ in size, and one perturbation cannot
UNIVERSAL_DEFAULTS: dict[str, Any] = {"steps": 1000, "targeted_steps": 1000, "target": "negated"}


def resolve_perturb_config(config: PerturbConfig) -> PerturbConfig:
    """Return `config` with the defaults that depend on its attack."""
    attack = "universal" if config.perturbation else config.attack
    if attack in PERTURBATION_ATTACKS.values():
        attack = vars(attack)["method"].name
    is_built_in = attack in (*PERTURBATION_ATTACKS, "universal")
    bound = _get_bound_options(attack)
    stated = {"epsilon": [bound["epsilon"]]} if "epsilon" in bound else {}
    stated |= {name: bound[name] for name in ("norm", "frames", "steps") if name in bound}
    for name, value in stated.items():
        if vars(config)[name] not in (value, PerturbConfig.model_fields[name].default):
            raise InputError(f"The attack has its own {name}, {bound[name]}. Leave out --{name}.")
    config = config.model_copy(update=stated)
    function = attack.func if isinstance(attack, partial) else PERTURBATION_ATTACKS.get(str(attack))
    method = getattr(function, "method", PERTURBATION_ATTACKS["ifgsm"].method)
    method = replace(method, **UNIVERSAL_DEFAULTS) if attack == "universal" else method
    is_named_loss = not is_custom_loss(config.loss)
    has_default_target = is_named_loss and not config.against and not bound.keys() & {"loss", "target"}
    target = method.target if config.target is None and has_default_target else config.target
    default_steps = method.steps if config.target is None else method.targeted_steps
    resolved = {
        "attack": attack,
        "epsilon": [] if config.threat is not None else sorted(set(config.epsilon)) or [method.epsilon],
        "steps": config.steps or (default_steps if is_built_in else None),
        "norm": config.norm or method.norm,
        "target": target,
        "against": config.against or "truth" if target is None else None,
        "variable": config.variable or ("tanh" if attack == "pcfa" and config.frames != "shared" else "clip"),
    }
    return config.model_copy(update=resolved)


def _get_bound_options(attack: Any) -> dict[str, Any]:
    """Return the keywords that a `partial`, or the settings after FILE.py:NAME, fix."""
    if isinstance(attack, str):
        return parse_settings(split_reference(split_label(attack)[1])[1])
    return attack.keywords if isinstance(attack, partial) else {}


def run_perturb(config: PerturbConfig, setup: EvaluationSetup) -> Result:
    """Attack the target of `setup` on each pair of `config`, or with a universal perturbation."""
    inputs, sampler, model = {}, None, setup.targets[0].model
    saved = read_perturbation(config.perturbation) if config.perturbation else None
    if saved is not None:
        config, inputs = _fit_config(config, saved), {"perturbation_sha256": hash_perturbation(saved)}
    elif config.attack == "universal" and config.data and not (config.crop or config.resize):
        config = config.model_copy(update={"resize": UNIVERSAL_SIZE})
    if config.attack == "universal" and saved is None:
        training_set, dataset = open_training_and_evaluation_sets(config, config.crop)
        sampler = create_universal_sampler(config, setup.components, training_set, dataset.read(0).size)
        inputs = {"train_data_fingerprint": training_set.pairs.compute_fingerprint()}
    else:
        dataset = open_evaluation_set(config)
    first_pair = dataset.read(0).to(setup.device)
    model.check_input(first_pair.frame1, gradient=saved is None)
    attacker = PairAttacker(config, setup)
    if saved is not None:
        _check_saved_size(config, saved, first_pair.size)
        attacker.universal[config.epsilon[0]] = saved.to(setup.device)

    def measure_attacks(run: RunDirectory) -> ResultPart:
        recorded = ResultPart()
        if sampler:
            for epsilon in config.epsilon:
                attacker.universal[epsilon], part = train_universal_perturbation(
                    run, config, setup, sampler, epsilon
                )
                recorded += part
        return recorded + attacker.evaluate_dataset(run, dataset)

    def analyze_rows(run: RunDirectory, result: Result) -> ResultPart:
        diagnostics = list(diagnose_perturbation(*result.rows[-2:]))
        for name, attack in setup.components.attacks.items():
            diagnostics += diagnose_unused_options(name, attack, setup.components)
        if unused_options := config.list_unused_options():
            message = f"A saved perturbation is not optimized: {', '.join(unused_options)} had no effect."
            diagnostics.append(Diagnostic("unused-options", "info", message))
        cached = run_clean_pass(model, first_pair)
        example = create_example_chart(run, cached, attacker.get_example(), attacker.create_objective(0))
        return ResultPart(charts=[*create_epsilon_charts(result), example], diagnostics=diagnostics)

    attack = None if config.perturbation else AttackPlan(setup.network, setup.defenses)
    return execute_run(
        config,
        setup,
        dataset,
        measure_attacks,
        analyze_rows,
        inputs=inputs,
        perturbation=saved,
        attack=attack,
    )


def _fit_config(config: PerturbConfig, perturbation: Tensor) -> PerturbConfig:
    """Take the bound, the frames that change and the size from a saved (2,3,H,W) `perturbation`."""
    is_used = [bool(part.any()) for part in perturbation]
    if perturbation[0].equal(perturbation[1]):
        frames = "shared"
    else:
        frames = {(True, True): "both", (True, False): "first", (False, True): "second"}[
            is_used[0], is_used[1]
        ]
    if config.frames not in ("both", frames) and any(is_used):
        raise InputError(
            f"{config.perturbation} is for --frames {frames}, not {config.frames}. Leave out --frames."
        )
    used = perturbation[is_used] if any(is_used) else perturbation
    epsilon = used.abs().max() if config.norm == "linf" else used.square().mean().sqrt()
    resize = config.resize or (None if config.crop else f"{perturbation.shape[2]}x{perturbation.shape[3]}")
    return config.model_copy(
        update={"epsilon": [round(float(epsilon), 7)], "frames": frames, "resize": resize}
    )


def _check_saved_size(config: PerturbConfig, perturbation: Tensor, frame_size: tuple[int, int]) -> None:
    if perturbation.shape[2:] != frame_size:
        raise InputError(
            f"{config.perturbation} is for frames of {perturbation.shape[2]}x{perturbation.shape[3]}, not "
            f"{frame_size[0]}x{frame_size[1]}. Give that size as --crop or --resize."
        )


def build_perturb_findings(result: Result) -> Iterator[Finding]:
    """Yield the conclusions of `result` at its largest bound."""
    clean, noise, attacked = result.rows[0], *result.rows[-2:]
    subject = f"{attacked.attack}{describe_defense(attacked.defense)}"
    if "epsilon" in attacked.settings:
        subject = f"Within {format_setting(attacked.settings['epsilon'])} ({result.spec['norm']}), {subject}"
    create_finding = partial(
        Finding, defense=attacked.defense, threat=str(attacked.settings.get("threat", result.spec["norm"]))
    )
    detail = (
        f"Noise of that size moves it by {format_pixels(noise.deviation)}. With the frames rounded to 8 bits "
        f"the attack reaches {format_pixels(attacked.rounded_deviation)}."
    )
    detail += describe_epe_change(attacked.clean_epe or clean.epe, attacked.epe)
    detail += describe_extra_metrics(result, attacked)
    yield create_finding(
        headline=f"{subject} moves the flow by {format_pixels(attacked.deviation)}.", detail=detail
    )
    if attacked.target_distance is not None:
        origin, distance = "the ground truth", attacked.epe
        if distance is None:
            origin, distance = "the clean flow", attacked["deviation"]
        nearer = (
            f"its target than {origin}"
            if attacked.target_distance < distance
            else f"{origin} than its target"
        )
        yield create_finding(
            headline=f"The flow ends nearer {nearer}.",
            detail=f"Its distance to the target goes from {format_pixels(clean.target_distance)} to "
            f"{format_pixels(attacked.target_distance)}.",
        )


COMMAND = Command(PerturbConfig, with_setup(run_perturb), build_perturb_findings, resolve_perturb_config)
