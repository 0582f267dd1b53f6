"""The discrepancy between clean and attacked features, and their embeddings."""

import numpy as np
import torch
from torch import Tensor

from flowsiege._utils.seeding import create_generator
from flowsiege.metrics.discrepancy import compute_mmd
from flowsiege.runs.charts import Chart, Panel, Series
from flowsiege.runs.parts import ResultPart

MAX_BARS = 36

# Each pass's (C,) spatial mean of a layer's output: by layer, then by clean, noise or patch.
Features = dict[str, dict[str, list[Tensor]]]


def select_layers(layers: list[str], count: int, required: tuple[str, ...]) -> list[str]:
    """Return the layers that a chart shows, in order.

    Args:
        layers: All names.
        count: How many to take at even intervals.
        required: Names to take in addition.
    """
    selected = {layers[index] for index in np.linspace(0, len(layers) - 1, count, dtype=int)}
    return [layer for layer in layers if layer in selected or layer in required]


def analyze_features(features: Features, matching: tuple[str, str] | None, seed: int) -> ResultPart:
    """Return each layer's MMD between clean and attacked features, its chart, and two layers' embeddings.

    Args:
        features: Those of all passes.
        matching: The layers before and after the correlation. None: the first, and that of the largest MMD.
        seed: Of the initialization of t-SNE.
    """
    points = {
        layer: {kind: torch.stack(vectors).nan_to_num(0, 0, 0) for kind, vectors in by_kind.items()}
        for layer, by_kind in features.items()
    }
    mmd = {
        layer: {attack: compute_mmd(by_kind["clean"], by_kind[attack]) for attack in ("noise", "patch")}
        for layer, by_kind in points.items()
    }
    embedded_layers = matching or (next(iter(mmd)), max(mmd, key=lambda layer: mmd[layer]["patch"]))
    prefixes = ("Before the correlation, ", "After it, ") if matching else ("", "")
    panels = [
        Panel(
            kind="points",
            title=f"{prefix}{layer}: MMD {mmd[layer]['patch']:.3f}",
            series=_embed_points(points[layer], seed),
        )
        for prefix, layer in zip(prefixes, embedded_layers, strict=True)
    ]
    note = (
        "t-SNE of each pass's features, averaged over space. Separate clusters show the layer at which the "
        "patch takes effect."
    )
    charts = [
        Chart(name="embeddings", title="Clean and attacked features", note=note, columns=2, panels=panels),
        _create_mmd_chart(mmd, embedded_layers),
    ]
    return ResultPart(charts=charts, summary={"mmd": mmd, "matching": list(matching) if matching else None})


def _create_mmd_chart(mmd: dict[str, dict[str, float]], required_layers: tuple[str, ...]) -> Chart:
    layers = select_layers(list(mmd), MAX_BARS, required_layers)
    series = [
        Series(name=attack, x=[*layers], y=[mmd[layer][attack] for layer in layers])
        for attack in ("patch", "noise")
    ]
    panel = Panel(kind="bars", y_label="MMD to the clean features", series=series)
    return Chart(name="mmd", title="Discrepancy by layer", panels=[panel])


def _embed_points(points_by_kind: dict[str, Tensor], seed: int) -> list[Series]:
    from sklearn.manifold import TSNE  # slow to import

    points = torch.cat(list(points_by_kind.values())).numpy()
    initialization = create_generator(seed, "t-SNE").normal(0, 1e-4, (len(points), 2))
    perplexity = min(30, max(1, (len(points) - 1) / 3))
    embedding = TSNE(perplexity=perplexity, init=initialization, random_state=0).fit_transform(points)
    offsets = np.cumsum([len(part) for part in points_by_kind.values()])[:-1]
    return [
        Series(name=kind, x=part[:, 0].tolist(), y=part[:, 1].tolist())
        for kind, part in zip(points_by_kind, np.split(np.nan_to_num(embedding), offsets), strict=True)
    ]
