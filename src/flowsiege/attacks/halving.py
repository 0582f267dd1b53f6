"""Successive halving: choosing among candidates with few passes."""

from collections.abc import Callable
from math import ceil, log2
from typing import NamedTuple

PASSES_PER_CANDIDATE = 3  # over all rounds, in units of its passes in one

# Maps the indices of candidates and of crops to one score per candidate; higher is better.
ScoreCandidates = Callable[[list[int], range], list[float]]


class Round(NamedTuple):
    """Each of the best `candidate_count` candidates gets `pass_count` passes."""

    candidate_count: int
    pass_count: int


def plan_halving_rounds(candidate_count: int, pass_count: int, min_pass_count: int = 1) -> list[Round]:
    """Return the rounds of a selection.

    Args:
        candidate_count: Only the first ones take part, if the passes do not suffice for all.
        pass_count: The passes of all rounds are at most this.
        min_pass_count: The passes of a candidate in a round are at least this.
    """
    count, rounds = min(candidate_count, pass_count // (PASSES_PER_CANDIDATE * min_pass_count)), []
    while count > 1:
        share = max(min_pass_count, pass_count // (count * ceil(log2(count))))
        rounds.append(Round(count, share))
        pass_count -= count * share
        count = ceil(count / 2)
    return rounds


def count_passes(rounds: list[Round]) -> int:
    """Return the passes that all `rounds` take."""
    return sum(count * share for count, share in rounds)


def select_by_halving(
    rounds: list[Round], score_candidates: ScoreCandidates, first_crop: int, advantage: float = 0
) -> int:
    """Return the index of the candidate with the best mean score.

    Args:
        rounds: From `plan_halving_rounds`.
        score_candidates: Compares candidates on crops.
        first_crop: Each round uses new crops, numbered from this.
        advantage: Added to each score of the first candidate.
    """
    totals = dict.fromkeys(range(rounds[0].candidate_count if rounds else 1), 0.0)
    ranking = list(totals)
    for count, crop_count in rounds:
        remaining, crops = ranking[:count], range(first_crop, first_crop + crop_count)
        for index, score in zip(remaining, score_candidates(remaining, crops), strict=True):
            totals[index] += crop_count * (score + (advantage if index == 0 else 0))
        ranking = sorted(remaining, key=lambda index: -totals[index])
        first_crop = crops.stop
    return ranking[0]
