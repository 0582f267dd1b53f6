"""The run that `audit`, `patch` and `evaluate` share: make the conditions, evaluate them, show an example."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from flowsiege.commands.shared.execution import execute_run
from flowsiege.commands.shared.images import store_example
from flowsiege.commands.shared.per_pair import PerPairTrainer
from flowsiege.commands.shared.samples import create_evaluator, evaluate_pairs
from flowsiege.config.attacks import AttackConfig
from flowsiege.config.evaluation import PoseConfig
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.diagnostics.attacks import diagnose_attack_rows
from flowsiege.evaluation.conditions import Condition, evaluate_conditions
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.metrics.attack_rows import group_attack_rows
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Result
from flowsiege.structures.diagnostic import Diagnostic

CreateConditions = Callable[[RunDirectory], tuple[list[Condition], ResultPart]]


def run_conditions(
    config: PoseConfig,
    setup: EvaluationSetup,
    dataset: TransformedDataset,
    create_conditions: CreateConditions,
    per_pair: PerPairTrainer | None = None,
    **options: Any,
) -> Result:
    """Evaluate conditions on a dataset.

    Args:
        config: With its defaults resolved.
        setup: What `config` names.
        dataset: The evaluation set.
        create_conditions: Trains the attacks, and returns them with what the training recorded.
        per_pair: The trainer of attacks that are made during the evaluation.
        **options: Those of `execute_run`.
    """
    evaluator, conditions = create_evaluator(config, setup.components), list[Condition]()

    def measure_conditions(run: RunDirectory) -> ResultPart:
        created, recorded = create_conditions(run)
        conditions.extend(created)
        evaluate_pair = partial(evaluate_conditions, evaluator, conditions)
        state = per_pair.state if per_pair else None
        return recorded + evaluate_pairs(
            run, dataset, evaluate_pair, setup.device, quiet=config.quiet, state=state
        )

    def analyze_rows(run: RunDirectory, result: Result) -> ResultPart:
        rows = [row for row in result.rows if row.defense == conditions[0].target.label]
        last_row = next(iter(group_attack_rows(rows).values()), rows)[-1]  # of the first threat model
        deviations = [
            sample.deviation or 0 for sample in result.samples if sample.condition == last_row.condition
        ]
        median_pair = dataset.read(int(np.argsort(deviations, kind="stable")[len(deviations) // 2]))
        diagnostics = list(diagnose_attack_rows(result.rows)) if isinstance(config, AttackConfig) else []
        if config.motion == "realistic" and isinstance(config, AttackConfig):
            message = "Patches are trained static, as in Schrodi et al. 2022, and move only in evaluation."
            diagnostics.append(Diagnostic("static-training", "info", message))
        example = store_example(run, evaluator, conditions, median_pair.to(setup.device))
        part = ResultPart(diagnostics=diagnostics, example=example)
        return per_pair.summarize_searches() + part if per_pair else part

    return execute_run(config, setup, dataset, measure_conditions, analyze_rows, **options)
