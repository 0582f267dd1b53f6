"""The attacks that take steepest-descent steps and project: FGSM and its descendants."""

from functools import partial

from flowsiege.attacks.optimizers import SteepestDescent
from flowsiege.attacks.perturbation import (
    PerturbationMethod,
    PerturbationProblem,
    bind_method,
    compute_step_sizes,
    run_method,
)
from flowsiege.errors import InputError
from flowsiege.threat_models.perturbation import PerturbationThreatModel

MOMENTUM = 0.47


def _take_sign_steps(
    problem: PerturbationProblem, *, is_random: bool = False, momentum: float = 0
) -> PerturbationThreatModel:
    threat_model = problem.create_threat_model(is_random=is_random)
    step_sizes = compute_step_sizes(problem.epsilon, problem.steps, problem.step_size, is_random=is_random)
    step_sizes = step_sizes.to(problem.cached.clean.frame1)
    optimizer = SteepestDescent(threat_model.list_variables(), 0, norm=problem.norm, momentum=momentum)
    for _ in problem.run_steps(threat_model, optimizer, step_sizes.__getitem__):
        pass
    return threat_model


def _take_one_step(problem: PerturbationProblem) -> PerturbationThreatModel:
    if problem.steps > 1:
        raise InputError(f"fgsm takes one step, got steps={problem.steps}. Use ifgsm for more.")
    return _take_sign_steps(problem)


_take_random_steps = partial(_take_sign_steps, is_random=True)

fgsm = bind_method(
    run_method, PerturbationMethod("fgsm", "One sign step.", _take_one_step, steps=1, targeted_steps=1)
)
ifgsm = bind_method(run_method, PerturbationMethod("ifgsm", "Many sign steps.", _take_sign_steps))
mifgsm = bind_method(
    run_method,
    PerturbationMethod("mifgsm", "Sign steps with momentum.", partial(_take_sign_steps, momentum=MOMENTUM)),
)
pgd = bind_method(
    run_method, PerturbationMethod("pgd", "Sign steps from a random initialization.", _take_random_steps)
)
cospgd = bind_method(
    run_method,
    PerturbationMethod(
        "cospgd",
        "PGD that favors the pixels with far to go (Agnihotri et al. 2024).",
        _take_random_steps,
        is_weighted=True,
    ),
)
