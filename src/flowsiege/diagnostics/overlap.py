"""Finding the evaluated pairs that given weights, a patch or a perturbation were trained on."""

from collections.abc import Mapping

from flowsiege.datasets.signatures import FrameIndex, FrameSignature, Match
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.structures.diagnostic import Diagnostic


def check_training_overlap(
    evaluated: TransformedDataset, records: Mapping[str, frozenset[str]], *, quiet: bool
) -> list[Diagnostic]:
    """Return a diagnostic for each training record that shares frames with the `evaluated` pairs.

    Args:
        evaluated: The evaluation set. It is decoded only if a record exists and its frames are not memoized.
        records: Training records by what was trained: "network", "patch" or "perturbation".
        quiet: Whether to hide the progress.
    """
    diagnostics = []
    for name, record in records.items():
        matches = _match_pairs(evaluated, record, quiet)
        count = len(matches) - matches.count(Match.NONE)
        if Match.COPY in matches:
            message = (
                f"The {name} was trained on {count} of the {len(evaluated)} evaluated pairs, or on one of "
                "their frames, so this result does not hold for unseen frames. Evaluate it on other data, or "
                "give --limit to keep to the first pairs, which training holds out."
            )
            diagnostics.append(Diagnostic("training-overlap", "error", message))
        elif count:
            message = (
                f"{count} of the {len(evaluated)} evaluated pairs differ from frames that the {name} was "
                "trained on by no more than compression noise. They are copies, or show the same static "
                "scene. Evaluate it on other data."
            )
            diagnostics.append(Diagnostic("training-similarity", "warning", message))
    return diagnostics


def _match_pairs(evaluated: TransformedDataset, record: frozenset[str], quiet: bool) -> list[Match]:
    signatures = [signature for signature in map(FrameSignature.decode, record) if signature]
    matches = [Match.NONE] * len(evaluated)
    if signatures:
        frames = FrameIndex(signatures)
        for index, pair_signatures in enumerate(evaluated.identifier.stream_signatures(quiet=quiet)):
            matches[index] = frames.match_pair(pair_signatures)
    if len(signatures) < len(record):
        for index, name_hash in enumerate(evaluated.pairs.hash_names()):
            if name_hash in record:
                matches[index] = Match.COPY
    return matches
