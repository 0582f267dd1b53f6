"""I wrote a defense: evaluate it adaptively and give me the LaTeX table.

python examples/own_defense.py kitti2015/
"""

import sys

import torch.nn.functional as F
from torch import nn

import flowsiege


class Posterize(nn.Module):
    """Stands for yours: frames to frames. Its backward pass is the gradient that the attacker gets."""

    def forward(self, frames):
        smooth = F.avg_pool2d(frames, 3, 1, 1, count_include_pad=False)
        return smooth + ((8 * smooth).round() / 8 - smooth).detach()  # rounding alone has no gradient


def main(data=None, seeds=3, **settings):
    runs = [flowsiege.audit(data=data, defenses=[Posterize()], seed=n, **settings) for n in range(seeds)]
    flowsiege.report(*(run.folder for run in runs), out="table.tex")
    print("Wrote table.tex")


if __name__ == "__main__":
    main(*sys.argv[1:2])
