"""`flowsiege tune`: the EPE over a defense's threshold and strength (Lis 2022, figure 4.5)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from flowsiege._utils.options import format_options
from flowsiege.backends.base import CachedForward
from flowsiege.commands.base import Command
from flowsiege.commands.shared.data import open_evaluation_set, open_training_and_evaluation_sets
from flowsiege.commands.shared.execution import execute_run
from flowsiege.commands.shared.patch_plan import PatchPlan
from flowsiege.commands.shared.patch_request import PatchRequest
from flowsiege.commands.shared.patch_training import PatchTrainer
from flowsiege.commands.shared.placement import place_patches
from flowsiege.commands.shared.samples import create_evaluator, evaluate_pairs
from flowsiege.commands.shared.setup import with_setup
from flowsiege.config.studies import TuneConfig
from flowsiege.defenses.base import Preprocessing, overrides_method
from flowsiege.defenses.custom import ForeignPreprocessing
from flowsiege.defenses.detection import BlockDetector
from flowsiege.errors import InputError
from flowsiege.evaluation.conditions import Attacks
from flowsiege.evaluation.controls import create_noise_patch
from flowsiege.evaluation.evaluator import Evaluator, Measurement, create_sample
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.io.patches import encode_patch_file
from flowsiege.metrics.intervals import is_negligible
from flowsiege.metrics.pixelwise import compute_endpoint_error, compute_masked_mean
from flowsiege.models.base import FlowModel
from flowsiege.reporting.formatting import format_pixels
from flowsiege.runs.charts import Chart, Panel
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Result
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.structures.finding import Finding
from flowsiege.structures.records import Sample, Setting
from flowsiege.threat_models.base import ThreatModel, concatenate_parameters, render_attack
from flowsiege.transforms.base import Parameters

ATTACKS = ("none", "noise", "patch")  # the rows of each setting


def resolve_tune_config(config: TuneConfig) -> TuneConfig:
    """Return `config` with distinct thresholds and strengths, in ascending order."""
    return config.model_copy(
        update={"thresholds": sorted(set(config.thresholds)), "strengths": sorted(set(config.strengths))}
    )


def require_block_detector(defense: Preprocessing | None) -> BlockDetector:
    """Return the `BlockDetector` that `defense` is or wraps, or raise InputError."""
    module = defense.module if isinstance(defense, ForeignPreprocessing) else None
    # The grid calls only `compute_marks` and `apply_marks`, so a subclass may override no other step.
    if isinstance(module, BlockDetector) and not any(
        overrides_method(module, name, BlockDetector) for name in ("forward", "pair", "maps")
    ):
        return module
    if not isinstance(defense, BlockDetector):
        name = defense.name if defense else "none"
        raise InputError(
            f"tune cannot vary the threshold and strength of defense '{name}'. Give --defense lgs or "
            "--defense ilp."
        )
    return defense


def run_tune(config: TuneConfig, setup: EvaluationSetup) -> Result:
    """Evaluate the defense of `setup` at each setting of `config`, under a given or a non-adaptive patch."""
    defense, components = require_block_detector(setup.targets[0].defense), setup.components
    plan = None
    run_options: dict[str, Any] = {}
    if components.patch is None:
        training_set, dataset = open_training_and_evaluation_sets(config, config.train_crop)
        first_pair = dataset.read(0).to(setup.device)
        plan = PatchPlan(config, components, training_set, setup.source, first_pair)
        config, run_options = cast(TuneConfig, plan.config), plan.run_options
    else:
        dataset = open_evaluation_set(config)

    def measure_settings(run: RunDirectory) -> ResultPart:
        trainer = PatchTrainer(plan, run) if plan else None
        request = PatchRequest(setup.get_attacked_model(None))
        patch = trainer.train_patch(request).patch if trainer else components.patch
        assert patch is not None
        run.write_artifact("patch", "patch.png", encode_patch_file(patch))
        patches = {"noise": create_noise_patch(patch, config.seed), "patch": patch}
        attacks = place_patches(config, components, patches)
        grid = _SettingsGrid(config, create_evaluator(config, components), setup.network, defense, attacks)
        evaluated = evaluate_pairs(
            run,
            dataset,
            grid.evaluate_pair,
            setup.device,
            quiet=config.quiet,
            samples_per_pair=len(ATTACKS) * len(grid.list_settings()),
        )
        return trainer.recorded + evaluated if trainer else evaluated

    def analyze_rows(run: RunDirectory, result: Result) -> ResultPart:
        return _recommend_setting(config, defense, result)

    return execute_run(config, setup, dataset, measure_settings, analyze_rows, **run_options)


class _Draw(NamedTuple):
    """One pose of one patch, with its flow at each remaining setting."""

    parameters: Parameters
    attacked: AttackedBatch
    flows: Iterator[Tensor]


@dataclass(frozen=True)
class _SettingsGrid:
    """Evaluates a pair without the defense and at each setting. Its iterators follow `list_settings`."""

    config: TuneConfig
    evaluator: Evaluator
    network: FlowModel
    defense: BlockDetector
    attacks: Attacks

    def list_settings(self) -> list[dict[str, Setting]]:
        """Return the settings of the rows; the first are empty, for the undefended network."""
        settings: list[dict[str, Setting]] = [{}]
        for threshold, strength in product(self.config.thresholds, self.config.strengths):
            settings.append({"threshold": threshold, "strength": strength})
        return settings

    def evaluate_pair(self, clean: Batch) -> Iterator[Sample]:
        """Yield the samples of the pair `clean`, setting by setting."""
        draws = {attack: self._render_draws(model, clean) for attack, model in self.attacks.items()}
        clean_flows = self._iterate_flows(clean.frame1, clean.frame2)
        undefended_flow = next(clean_flows)
        clean_flows = chain([undefended_flow], clean_flows)
        for settings, clean_flow in zip(self.list_settings(), clean_flows, strict=True):
            label = self.defense.name if settings else "none"
            cached = CachedForward(self.network, clean, clean_flow)
            shift = compute_endpoint_error(clean_flow, undefended_flow).mean().item()
            measurement = self.evaluator.measure_clean(cached).add_values(shift=shift)
            yield create_sample(clean, label, "none", [measurement], **settings)
            for attack, attack_draws in draws.items():
                measurements = [self._measure_next(cached, undefended_flow, draw) for draw in attack_draws]
                yield create_sample(clean, label, attack, measurements, **settings)

    def _render_draws(self, threat_model: ThreatModel, clean: Batch) -> list[_Draw]:
        draws = []
        for sampled in self.evaluator.sample_draws(threat_model, clean):
            parameters = concatenate_parameters([sampled], clean.frame1.device)
            attacked = render_attack(threat_model, clean, parameters)
            draws.append(_Draw(parameters, attacked, self._iterate_flows(attacked.frame1, attacked.frame2)))
        return draws

    def _measure_next(self, cached: CachedForward, undefended_flow: Tensor, draw: _Draw) -> Measurement:
        """Advance `draw` to the next setting, whose clean flow is in `cached`."""
        flow = next(draw.flows)
        evaluator = replace(self.evaluator, is_brief=True)
        (measurement,) = evaluator.measure_flow(cached, draw.attacked, flow, draw.parameters)
        assert draw.attacked.mask is not None
        shift = compute_masked_mean(compute_endpoint_error(flow, undefended_flow), draw.attacked.mask)
        return measurement.add_values(shift=shift.item())

    def _iterate_flows(self, frame1: Tensor, frame2: Tensor) -> Iterator[Tensor]:
        """Yield the flow at each setting. Consecutive settings with equal marks share one pass."""
        frames = torch.cat([frame1, frame2])
        flow = undefended_flow = self.network.compute_flow(*frames.chunk(2))
        yield flow
        previous_marks = torch.zeros_like(frames[:, :1])
        for marks in self.defense.iterate_marks(frames, self.config.thresholds, self.config.strengths):
            if not marks.any():
                flow = undefended_flow
            elif not marks.equal(previous_marks):
                flow = self.network.compute_flow(*self.defense.apply_marks(frames, marks).chunk(2))
            previous_marks = marks
            yield flow


def _recommend_setting(config: TuneConfig, defense: BlockDetector, result: Result) -> ResultPart:
    """Select the setting with the lowest maximum of the metric over `ATTACKS`."""
    metric = "epe" if all(row.epe is not None for row in result.rows) else "shift"
    if any(row[metric] is None for row in result.rows):
        return ResultPart()
    values = {row.condition: row[metric] for row in result.rows}
    grids = {
        attack: [
            [values[defense.name, attack, ("threshold", t), ("strength", s)] for t in config.thresholds]
            for s in config.strengths
        ]
        for attack in ATTACKS
    }
    worst_case = torch.tensor(list(grids.values()), dtype=torch.float64).amax(0)
    row, column = divmod(int(worst_case.argmin()), len(config.thresholds))
    best = {"threshold": config.thresholds[column], "strength": config.strengths[row]}
    undefended_worst_case = max(values["none", attack] for attack in ATTACKS)
    gain = undefended_worst_case - float(worst_case.min())
    summary = {
        "score": metric,
        "best": best,
        "defense": format_options(defense.name, defense.settings.model_dump() | best),
        "helps": gain > 0 and not is_negligible(gain, undefended_worst_case),
    }
    panels = [
        Panel(
            kind="heat",
            title=f"{title} (no defense: {values['none', attack]:.2f})",
            x=list(config.thresholds),
            y=list(config.strengths),
            values=grids[attack],
            x_label="Threshold",
            y_label="Strength",
            unit="EPE (px)" if metric == "epe" else "Distance to the clean, undefended flow (px)",
            marked=(row, column),
        )
        for attack, title in (("patch", "Under the patch"), ("none", "Clean"))
    ]
    note = "The outline marks the setting whose worst case, clean or attacked, is lowest."
    title = f"The settings of {defense.name}"
    chart = Chart(name="settings", title=title, note=note, columns=2, panels=panels)
    return ResultPart(charts=[chart], summary=summary)


def build_tune_findings(result: Result) -> Iterator[Finding]:
    """Yield the recommended setting of `result`, unless its metrics cannot be trusted."""
    summary = result.summary
    if not summary.get("best") or not result.is_trusted:
        return
    defense, metric = result.rows[-1].defense, summary["score"]

    def describe_change(attack: str) -> str:
        undefended, defended = result.row("none", attack), result.row(defense, attack, **summary["best"])
        return f"from {format_pixels(undefended[metric])} to {format_pixels(defended[metric])}"

    quantity = "EPE" if metric == "epe" else "distance to the clean, undefended flow"
    effect = (
        f"It takes the {quantity} {describe_change('patch')} under the patch, and {describe_change('none')} "
        "on clean frames."
    )
    if summary["helps"]:
        headline = f"The best setting is {summary['defense']}."
        detail = (
            f"{effect} This patch is non-adaptive: run 'flowsiege audit' on that setting before you "
            "rely on it."
        )
    else:
        headline = f"No setting of {defense} helps."
        detail = f"The least harmful is {summary['defense']}. {effect}"
    yield Finding(headline=headline, detail=detail, defense=defense)


COMMAND = Command(TuneConfig, with_setup(run_tune), build_tune_findings, resolve_tune_config)
