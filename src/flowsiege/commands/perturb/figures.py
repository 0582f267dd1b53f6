"""The figures of an attack on whole frames."""

import torch
from torch import Tensor

from flowsiege.attacks.objective import Objective
from flowsiege.backends.base import CachedForward
from flowsiege.commands.shared.images import create_image_panel
from flowsiege.io.color import compute_color_scale, render_flow
from flowsiege.io.images import to_uint8
from flowsiege.runs.charts import Chart, Panel, Series
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.record import Result
from flowsiege.structures.attacked_batch import AttackedBatch

QUANTITIES = {
    "deviation": "Deviation (px)",
    "epe": "EPE (px)",
    "target_distance": "Distance to the target (px)",
}


def create_example_chart(
    run: RunDirectory, cached: CachedForward, frames: Tensor, objective: Objective
) -> Chart:
    """Return the chart of one attacked pair.

    Args:
        run: Keeps the images.
        cached: The model, and the clean pair.
        frames: (2,3,H,W): the attacked pair.
        objective: Gives the target, if there is one.
    """
    clean = cached.clean
    changes = frames - torch.cat([clean.frame1, clean.frame2])
    # An L2 bound allows a few large values, which would leave the others gray.
    gain = 0.5 / max(min(float(changes.abs().max()), 3 * float(changes.std())), 1e-6)
    flows = {"Clean flow": cached.clean_flow[0], "Attacked flow": cached(*frames.split(1))[0]}
    inputs = objective.add_target(
        objective.build_inputs(cached, AttackedBatch(clean.frame1, clean.frame2)), clean
    )
    if inputs.target is not None:
        flows["Target"] = torch.where(inputs.mask, inputs.target[0], torch.nan)
    shown = int(not changes[0].any() and bool(changes[1].any()))
    panels = [create_image_panel(run, f"Attacked frame {shown + 1}", to_uint8(frames[shown]))]
    for number, change in enumerate(changes, 1):
        title = f"Perturbation of frame {number}, times {gain:.0f}"
        panels.append(create_image_panel(run, title, to_uint8(0.5 + gain * change)))
    # The attack often moves flow a hundred times as far, so one scale would leave the clean flow white.
    shared_scale = compute_color_scale(*list(flows.values())[1:])
    for title, flow in flows.items():
        scale = compute_color_scale(flow) if title == "Clean flow" else shared_scale
        panels.append(
            create_image_panel(run, f"{title} (full color: {scale:.0f} px)", render_flow(flow, scale))
        )
    note = f"Pair {clean.ids[0]}, at the largest bound."
    return Chart(name="example", title="What happens to the flow", note=note, columns=3, panels=panels)


def create_epsilon_charts(result: Result) -> list[Chart]:
    """Return the chart of the metrics by bound, if `result` has several."""
    epsilons, last_row, panels = result.spec["epsilon"], result.rows[-1], []
    if len(epsilons) < 2:
        return []
    for name, quantity in (QUANTITIES | {name: name for name in last_row.extra_metrics}).items():
        lines = {
            last_row.attack: (last_row.attack, name),
            f"{last_row.attack}, 8 bits": (last_row.attack, f"rounded_{name}"),
            "noise": ("noise", name),
        }
        series = [
            Series(
                name=title,
                x=epsilons,
                y=[row.get_metric(metric) for row in result.rows if row.attack == attack],
            )
            for title, (attack, metric) in lines.items()
            if last_row.get_metric(metric) is not None
        ]
        if series:
            panels.append(
                Panel(kind="lines", x_label=f"ε ({result.spec['norm']})", y_label=quantity, series=series)
            )
    return [
        Chart(name="budgets", title="Deviation by bound", columns=min(len(panels), 3) or 1, panels=panels)
    ]
