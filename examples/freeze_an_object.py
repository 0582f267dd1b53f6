"""A rectangular patch in a region that makes one object look still: python examples/freeze_an_object.py"""

import torch
from skimage import data

import flowsiege
from flowsiege import attacks


def main(steps=200):
    model = flowsiege.load_model()
    scene, cat = (torch.from_numpy(image).permute(2, 0, 1) / 255 for image in (data.coffee(), data.chelsea()))
    frame1, frame2 = scene[:, :192, :320].repeat(2, 1, 1, 1).split(1)
    frame1[..., 30:100, 110:200] = frame2[..., 30:100, 120:210] = cat[:, 80:220:2, 140:320:2]  # moves 10 px
    mask = torch.zeros(192, 320, dtype=torch.bool)
    mask[30:100, 110:200] = True

    region = (104, 98, 160, 222)  # a billboard below the cat: top, left, bottom, right
    options = {"size": (56, 120), "region": region, "mask": mask, "target": "zero", "steps": steps}
    patch = attacks.train_patch(model, [(frame1[0], frame2[0])], **options).patch
    patched = attacks.apply_patch(patch, frame1, frame2, position=(104, 100))
    before, after = (model(*pair)[0].norm(dim=0)[mask].mean().item() for pair in ((frame1, frame2), patched))
    print(f"The cat's flow is {before:.2f} px without the patch, and {after:.2f} px with it.")
    return before, after


if __name__ == "__main__":
    main()
