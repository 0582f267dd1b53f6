"""The plain patch step on torchvision's and ptlflow's networks. Runs in the peers' own environment."""

import json

from torchvision.models import optical_flow

import flowsiege
from benchmarks.cases import time_plain_step
from benchmarks.measure import measure_unit_seconds
from flowsiege._utils.devices import select_device

SIZE = (320, 512)
PTLFLOW = {
    "flownetc": "flownetc",
    "raft-small": "raft_small:iterations=12",
    "raft": "raft:iterations=12",
}
TORCHVISION = {"raft-small": optical_flow.raft_small, "raft": optical_flow.raft_large}


def measure_units(network):
    device = select_device(None)
    network = network.eval().requires_grad_(False).to(device)
    return time_plain_step(network.compute_flow, SIZE, 50, device) / measure_unit_seconds(*SIZE)


if __name__ == "__main__":
    ptlflow = {
        model: measure_units(flowsiege.load_model(f"ptlflow:{name}", "random"))
        for model, name in PTLFLOW.items()
    }
    torchvision = {
        model: measure_units(flowsiege.Foreign(build(), input_range="-1..1"))
        for model, build in TORCHVISION.items()
    }
    print(json.dumps({"ptlflow": ptlflow, "torchvision": torchvision}))
