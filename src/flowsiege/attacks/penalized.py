"""PCFA (Schmalfuss et al. 2022): L-BFGS, with the L2 bound as a penalty."""

import torch

from flowsiege.attacks.objective import compute_loss
from flowsiege.attacks.perturbation import PerturbationMethod, PerturbationProblem, bind_method, run_method
from flowsiege.errors import InputError
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.threat_models.perturbation import PenalizedPerturbationThreatModel, PerturbationThreatModel

PENALTY_WEIGHT = 2500  # times 1 / epsilon
LBFGS_ITERATIONS, LBFGS_HISTORY = 10, 20


def _solve_pcfa(problem: PerturbationProblem) -> PerturbationThreatModel:
    """A penalty lets iterates leave the bound, so each is projected, and the best is kept."""
    uses_tanh = (problem.parameterization or ("clip" if problem.frames == "shared" else "tanh")) == "tanh"
    if problem.norm != "l2" or problem.step_size is not None or (uses_tanh and problem.frames == "shared"):
        raise InputError(
            "pcfa needs norm='l2' and no step_size; with frames='shared', parameterization='clip'."
        )
    cached, objective = problem.cached, problem.objective
    epsilon = float(problem.epsilon)
    # Without improvement, the initialization is the result.
    start = best = problem.create_threat_model(is_random=False)
    if not epsilon:
        return best
    aims_at_zero = isinstance(objective.target, str) and objective.target == "zero"
    weight = PENALTY_WEIGHT / epsilon * (1 if aims_at_zero else 1.5)
    clean_inputs = objective.build_inputs(cached, AttackedBatch(cached.clean.frame1, cached.clean.frame2))
    clean_inputs = objective.add_target(clean_inputs, cached.clean)
    lowest = unattacked = float(compute_loss(objective.loss, cached.clean_flow, clean_inputs).detach())
    next_step = 0
    # The published form has no line search, and is the stronger one unless it diverges.
    for line_search in None, "strong_wolfe":
        threat_model = PenalizedPerturbationThreatModel(
            start, cached.clean, problem.frames, weight, uses_tanh
        )
        optimizer = torch.optim.LBFGS(
            threat_model.list_variables(),
            max_iter=LBFGS_ITERATIONS,
            history_size=LBFGS_HISTORY,
            tolerance_grad=0,
            tolerance_change=0,
            line_search_fn=line_search,
        )
        for step in problem.run_steps(threat_model, optimizer, first_step=next_step):
            next_step = step.step + 1
            with torch.no_grad():
                finite = [perturbation.nan_to_num(0) for perturbation in threat_model.compute_perturbations()]
                projected = PerturbationThreatModel(
                    finite, epsilon, norm="l2", frames=problem.frames, pairs=cached.clean
                )
                loss = float(objective.compute_losses(cached, projected(cached.clean, {})))
            if loss < lowest:
                best, lowest = projected, loss
            if loss >= unattacked and not line_search:
                break
    return best


pcfa = bind_method(
    run_method,
    PerturbationMethod(
        "pcfa",
        "L-BFGS toward a target, within an L2 bound (Schmalfuss et al. 2022).",
        _solve_pcfa,
        epsilon=0.005,
        steps=20,
        targeted_steps=20,
        norm="l2",
        target="zero",
        is_batched=False,
    ),
)
