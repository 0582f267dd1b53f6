"""Detecting networks and defenses whose output is not a function of one pair."""

from torch import Tensor, nn

from flowsiege._utils.module_state import preserve_state
from flowsiege.diagnostics.probes import (
    PairFunction,
    compute_output,
    create_different_pair,
    measure_difference,
)
from flowsiege.structures.batch import Batch
from flowsiege.structures.diagnostic import Diagnostic

# Relative differences. GPU kernels are not bitwise reproducible, and vary with the batch size.
RANDOMNESS_TOLERANCE = 1e-3
STATE_TOLERANCE = 1e-4
BATCH_TOLERANCE = 5e-2
MIN_RATIO_TO_NOISE = 10


def check_repeatability(
    module: nn.Module, function: PairFunction, pair: Batch, *, checks_batches: bool
) -> Diagnostic | None:
    """Return a diagnostic if `function` is random, or depends on earlier calls or on other samples.

    Args:
        module: The network or defense, which has a `name`. Its state is restored after the calls.
        function: Calls `module` on two frames.
        pair: One clean pair.
        checks_batches: Whether the run passes several pairs in one batch.
    """

    def run_sequence(*pairs: Batch) -> list[Tensor]:
        with preserve_state(module):
            return [compute_output(function, inputs) for inputs in pairs]

    other_pair = create_different_pair(pair)
    (repeated,) = run_sequence(pair)
    output, other_after_pair = run_sequence(pair, other_pair)
    noise = measure_difference(repeated, output)
    if noise > RANDOMNESS_TOLERANCE:
        message = (
            f"{module.name} is random, or keeps state between calls: the same frames gave different output. "
            "The deviation includes that noise and the gradient is unreliable, so this result cannot be "
            "trusted."
        )
        return Diagnostic("nondeterministic-model", "error", message)
    other_output, after_other_pair = run_sequence(other_pair, pair)
    drift = max(
        measure_difference(after_other_pair, output), measure_difference(other_after_pair, other_output)
    )
    if drift > STATE_TOLERANCE + MIN_RATIO_TO_NOISE * noise:
        message = (
            f"{module.name} keeps state between calls: its output for a pair depends on the previous call. "
            "Clean and attacked frames then affect each other, so this result cannot be trusted. Disable "
            "warm starts, feature caches and running statistics."
        )
        return Diagnostic("stateful-model", "error", message)
    if checks_batches:
        (batched,) = run_sequence(Batch.concatenate_batches([pair, other_pair]))
        if max(map(measure_difference, batched.split(1), (output, other_output))) > BATCH_TOLERANCE:
            message = (
                f"The output of {module.name} for a pair depends on the other pairs in the batch, so this "
                "result cannot be trusted. Compute its statistics per sample."
            )
            return Diagnostic("batch-dependent-model", "error", message)
    return None
