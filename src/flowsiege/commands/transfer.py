"""`flowsiege transfer`: a patch for each network, evaluated on every network."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from flowsiege.backends.dispatch import cache_forward
from flowsiege.commands.base import Command
from flowsiege.commands.shared.data import open_training_and_evaluation_sets
from flowsiege.commands.shared.execution import execute_run
from flowsiege.commands.shared.patch_plan import PatchPlan
from flowsiege.commands.shared.patch_request import PatchRequest
from flowsiege.commands.shared.patch_training import PatchTrainer
from flowsiege.commands.shared.placement import place_patches
from flowsiege.commands.shared.samples import create_evaluator, evaluate_pairs
from flowsiege.commands.shared.setup import split_weights, with_setup
from flowsiege.config.studies import TransferConfig
from flowsiege.errors import InputError
from flowsiege.evaluation.conditions import Attacks
from flowsiege.evaluation.controls import create_noise_patch
from flowsiege.evaluation.evaluator import Evaluator, create_sample
from flowsiege.evaluation.setup import DefendedModel, EvaluationSetup, combine_networks
from flowsiege.io.patches import encode_patch_file
from flowsiege.models.base import FlowModel
from flowsiege.reporting.formatting import format_pixels
from flowsiege.runs.charts import Chart, Panel
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import ALL_AT_ONCE, Result
from flowsiege.structures.batch import Batch
from flowsiege.structures.finding import Finding
from flowsiege.structures.records import Sample
from flowsiege.threat_models.base import ThreatModel


def resolve_transfer_config(config: TransferConfig) -> TransferConfig:
    """Return `config` with the `model` and the `weights` of the first of its `models`."""
    message = "Give two or more networks as --models, each as NAME or NAME@WEIGHTS."
    if len(config.models) < 2:
        raise InputError(message)
    model, weights = split_weights(config.models[0])
    resolved = {"model": model, "weights": weights}
    # Values that agree are accepted, so that a resolved config can be resolved again.
    if any(vars(config)[name] != resolved[name] for name in resolved.keys() & config.model_fields_set):
        raise InputError(message)
    return config.model_copy(update=resolved)


def run_transfer(config: TransferConfig, setup: EvaluationSetup) -> Result:
    """Train the patch of `config` on each network of `setup` with a gradient, and evaluate it on all."""
    (defended,) = setup.targets
    networks = _name_networks([setup.network, *setup.others])
    sources = {name: network for name, network in networks.items() if network.has_gradient}
    if len(networks) < 2 or not sources:
        raise InputError("Give two or more --models, of which at least one has a gradient.")
    ensemble = combine_networks(list(sources.values()))
    if config.together and len(sources) > 1:
        sources[ALL_AT_ONCE] = ensemble
    targets = {name: defended.replace_network(network) for name, network in networks.items()}
    training_set, dataset = open_training_and_evaluation_sets(config, config.train_crop)
    first_pair = dataset.read(0).to(setup.device)
    plan = PatchPlan(config, setup.components, training_set, ensemble, first_pair, setup.defenses)

    def measure_transfer(run: RunDirectory) -> ResultPart:
        trainer = PatchTrainer(plan, run)
        patches: dict[str, Tensor] = {}
        for index, (name, network) in enumerate(sources.items(), 1):
            source = replace(defended.replace_network(network), slug=f"source-{index}")
            patches[name] = trainer.train_patch(PatchRequest(source, suffix=f" for {name}")).patch
            run.write_artifact(
                f"patch/{name}", f"patches/{source.slug}.png", encode_patch_file(patches[name])
            )
        noise = create_noise_patch(next(iter(patches.values())), config.seed)
        control = place_patches(config, setup.components, {"noise": noise})["noise"]
        attacks = place_patches(config, setup.components, patches)
        evaluator = create_evaluator(config, setup.components)
        evaluate_pair = partial(_evaluate_targets, evaluator, targets, control, attacks)
        evaluated = evaluate_pairs(run, dataset, evaluate_pair, setup.device, quiet=config.quiet)
        return trainer.recorded + evaluated

    def analyze_rows(run: RunDirectory, result: Result) -> ResultPart:
        return ResultPart(
            charts=[_create_matrix_chart(result, defended, list(sources), list(targets))],
            diagnostics=[item for target in targets.values() for item in target.model.caveats],
        )

    return execute_run(plan.config, setup, dataset, measure_transfer, analyze_rows, **plan.run_options)


def _name_networks(networks: Sequence[FlowModel]) -> dict[str, FlowModel]:
    """Return `networks` by name; a repeated name gets the network's one-based index."""
    name_counts = Counter(network.name for network in networks)
    return {
        network.name if name_counts[network.name] == 1 else f"{network.name} #{index}": network
        for index, network in enumerate(networks, 1)
    }


def _get_attack_name(target: DefendedModel) -> str:
    return "adaptive" if target.defense else "patch"


def _evaluate_targets(
    evaluator: Evaluator,
    targets: dict[str, DefendedModel],
    control: ThreatModel,
    attacks: Attacks,
    clean: Batch,
) -> Iterator[Sample]:
    """Yield the samples of the pair `clean` on each of `targets`; `attacks` are by source network."""
    for name, target in targets.items():
        cached = cache_forward(target.model, clean)
        create_target_sample = partial(create_sample, clean, target.label, target=name)
        yield create_target_sample("none", [evaluator.measure_clean(cached)])
        yield create_target_sample("noise", evaluator.measure_attack(cached, control))
        for source, threat_model in attacks.items():
            measurements = evaluator.measure_attack(cached, threat_model)
            yield create_target_sample(_get_attack_name(target), measurements, source=source)


def _create_matrix_chart(
    result: Result, defended: DefendedModel, sources: list[str], targets: list[str]
) -> Chart:
    label, attack = defended.label, _get_attack_name(defended)
    deviations = [[result.row(label, "noise", target=target).deviation for target in targets]]
    for source in sources:
        deviations.append(
            [result.row(label, attack, target=target, source=source).deviation for target in targets]
        )
    panel = Panel(
        kind="heat",
        x=[*targets],
        y=["noise", *sources],
        values=deviations,
        x_label="Evaluated on",
        y_label="Trained on",
        unit="Deviation (px)",
    )
    return Chart(name="transfer", title="Source against target", panels=[panel])


def build_transfer_findings(result: Result) -> Iterator[Finding]:
    """Yield, for each network in `result`, the strongest patch that was trained on one other network."""
    for noise in (row for row in result.rows if row.attack == "noise"):
        target = noise.settings["target"]
        deviations = {
            row.settings["source"]: row["deviation"]
            for row in result.rows
            if row.settings["target"] == target and row.settings.get("source", ALL_AT_ONCE) != ALL_AT_ONCE
        }
        baselines = "Noise reaches"
        if target in deviations:
            baselines = (
                f"The patch trained on {target} reaches {format_pixels(deviations.pop(target))}, and noise"
            )
        if deviations:
            source = max(deviations, key=lambda name: deviations[name])
            yield Finding(
                headline=f"The best transferred patch moves the flow of {target} by "
                f"{format_pixels(deviations[source])}.",
                detail=f"It was trained on {source}. {baselines} {format_pixels(noise.deviation)}.",
                defense=noise.defense,
            )


COMMAND = Command(TransferConfig, with_setup(run_transfer), build_transfer_findings, resolve_transfer_config)
