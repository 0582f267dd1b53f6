"""Adversarial training in a loop of your own: python examples/pgd_in_training_loop.py kitti2015/"""

import sys

import torch

import flowsiege
from flowsiege import attacks


def main(data, steps=100):
    model = flowsiege.load_model().requires_grad_().train()  # or any module (frame1, frame2) -> flow
    optimizer, pairs = torch.optim.AdamW(model.parameters(), lr=1e-5), flowsiege.open_data(data)
    for step in range(steps):
        pair = pairs.read(step % len(pairs))
        # The attack leaves the model's mode, its gradients and the random state as they were.
        attacked = attacks.pgd(
            model,
            pair.frame1,
            pair.frame2,
            epsilon=2 / 255,
            steps=3,
            ground_truth=pair.truth,
            valid=pair.valid,
            seed=step,
        )
        loss = (model(attacked.frame1, attacked.frame2) - pair.truth).norm(dim=1)[pair.valid].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"Step {step}: adversarial EPE {loss.item():.2f} px")
    return model


if __name__ == "__main__":
    main(sys.argv[1])
