"""Is my own network safe behind ILP on my dash-cam video?

python examples/own_network.py drive.mp4
"""

import sys

from torch import nn

import flowsiege


class MyNetwork(nn.Module):
    """Stands for yours: two (B,3,H,W) frames in 0-255, to (B,2,H,W) pixels of flow."""

    def __init__(self):
        super().__init__()
        self.inner = flowsiege.load_model()

    def forward(self, frame1, frame2):
        return self.inner(frame1 / 255, frame2 / 255)


def main(video, **settings):
    network = flowsiege.Foreign(MyNetwork(), input_range="0..255")
    # Every tenth pair of the video's start is scored, and the patches train on what follows.
    settings = {"resize": "360x640", "every": 10, "limit": 20} | settings
    result = flowsiege.audit(network, data=video, defenses=["ilp"], **settings)
    print(f"The verdict is in {result.folder / 'report.html'}")
    return result


if __name__ == "__main__":
    main(sys.argv[1])
