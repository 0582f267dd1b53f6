"""A metric of your own in an audit's report: python examples/custom_metric.py kitti2015/"""

import sys

import flowsiege


def compute_reversed_percent(flow, inputs):
    """The percentage of the counted pixels whose flow points against the clean flow. Flow is (N,2,H,W)."""
    is_reversed = (flow * inputs.clean_flow).sum(1) < 0
    return 100 * (is_reversed & inputs.mask).sum((1, 2)) / inputs.mask.sum((1, 2))


reversed_flow = flowsiege.Metric("reversed", compute_reversed_percent, unit="%")


def main(data=None, **options):
    result = flowsiege.audit(data=data, defenses=["lgs"], metrics=[reversed_flow], **options)
    for defense, attack in ("none", "noise"), ("none", "patch"), ("lgs", "adaptive"):
        print(f"{defense}, {attack}: {result.row(defense, attack)['reversed']:.1f} % reversed")
    print(f"The table and the figure are in {result.folder / 'report.html'}")
    return result


if __name__ == "__main__":
    main(*sys.argv[1:2])
