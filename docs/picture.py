"""Draws the README's picture: python docs/picture.py PATCH.png"""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from skimage.data import stereo_motorcycle

import flowsiege
from flowsiege.attacks.placement import Pose, place
from flowsiege.io.color import compute_color_scale, render_flow
from flowsiege.io.images import to_uint8, to_tensor

clean = flowsiege.Batch(*(to_tensor(view)[None] for view in stereo_motorcycle()[:2]))
attacked = place(flowsiege.read_patch(sys.argv[1]), clean, [Pose(330, 330)])
with torch.no_grad():
    flows = [flowsiege.load_model()(pair.frame1, pair.frame2)[0] for pair in (clean, attacked)]
pictures = [to_uint8(attacked.frame1[0]), *(render_flow(flow, compute_color_scale(*flows)) for flow in flows)]
titles = "A patch on 2 % of the frame", "Flow without it", "Flow with it"
figure = Figure(figsize=(12, 3.05), layout="constrained")
for axes, picture, title in zip(figure.subplots(1, 3), pictures, titles, strict=True):
    axes.imshow(picture)
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig(Path(__file__).with_suffix(".jpg"), dpi=100)
