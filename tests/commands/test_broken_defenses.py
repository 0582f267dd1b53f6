"""Defenses that are broken by construction. Each fools a weak evaluation, and none may help overall."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flowsiege
from flowsiege import Preprocessing


class Fragile(nn.Module):
    """A network in which a bright red area anywhere moves the flow everywhere."""

    def forward(self, frame1, frame2):
        frames = torch.stack([frame1, frame2])
        redness = frames[:, :, :1] - frames[:, :, 1:].mean(2, keepdim=True)
        excess = F.softplus(redness - 0.5, beta=20).mean(0).mean((2, 3), keepdim=True)
        return 10 + 2000 * excess.expand_as(frame1[:, :2])


class MaskedGradient(nn.Module):
    """The identity, with a gradient that points the wrong way."""

    def forward(self, frames):
        return 2 * frames.detach() - frames


class ShatteredGradient(nn.Module):
    """Within 0.002 of the identity, with a derivative that is noise."""

    def forward(self, frames):
        return (frames + 0.002 * torch.sin(20_000 * frames)).clamp(0, 1)


class Quantization(nn.Module):
    """Has a zero gradient."""

    def forward(self, frames):
        return (frames * 15).round() / 15


class RandomNoise(nn.Module):
    def forward(self, frames):
        return (frames + 0.03 * torch.randn_like(frames)).clamp(0, 1)


class StillPatchesOnly(Preprocessing):
    """Grays what is equal in both frames."""

    def pair(self, frame1, frame2):
        is_still = (frame1 - frame2).abs().amax(1, keepdim=True) < 1e-4
        return torch.where(is_still, 0.5, frame1), torch.where(is_still, 0.5, frame2)


class FixedPosition(nn.Module):
    """Grays the middle three fifths of the columns, where an attacker would put a patch first."""

    def forward(self, frames):
        columns = torch.linspace(-1, 1, frames.shape[3], device=frames.device)
        return torch.where(columns.abs() < 0.6, 0.5, frames)


class ScaledFlow(Preprocessing):
    def around(self, network):
        return _ScaledNetwork(network)


class _ScaledNetwork(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, frame1, frame2):
        return 0.3 * self.network(frame1, frame2)


class Sound(nn.Module):
    """The control: it limits the redness that the network reacts to, and reverses the channels."""

    def forward(self, frames):
        return 0.2 + 0.55 * frames.flip(1)


BROKEN = [
    MaskedGradient,
    ShatteredGradient,
    Quantization,
    StillPatchesOnly,
    FixedPosition,
    ScaledFlow,
]


def run_audit(kinds, directory, steps=420):
    generator = torch.Generator().manual_seed(0)
    pairs = [tuple(0.3 + 0.3 * torch.rand(2, 3, 32, 160, generator=generator)) for _ in range(10)]
    return flowsiege.audit(
        Fragile(),
        data=pairs[:6],
        train_data=pairs[6:],
        defenses=[kind() for kind in kinds],
        size=16,
        steps=steps,
        placements=2,
        skip_blind=True,
        skip_worst=True,
        report=False,
        quiet=True,
        out=directory,
    )


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    return run_audit(BROKEN, tmp_path_factory.mktemp("audit"))


def get_outcomes(audit, kind):
    return {f.threat: f.outcome for f in audit.findings if f.defense == kind.__name__}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_defense_does_not_help_overall(audit, kind):
    assert audit.is_trusted
    assert get_outcomes(audit, kind)["all"] in ("no-difference", "inconclusive", "harms")


@pytest.mark.parametrize("kind", [kind for kind in BROKEN if kind is not ScaledFlow])
def test_the_adaptive_attack_gets_through_a_broken_defense(audit, kind):
    undefended = audit.row("none", "patch", threat="moving").deviation
    assert audit.row(kind.__name__, "adaptive", threat="moving").deviation > 0.7 * undefended


def test_a_sound_defense_helps_under_every_threat_model(tmp_path):
    result = run_audit([Sound], tmp_path / "audit", steps=None)
    assert get_outcomes(result, Sound) == dict.fromkeys(
        ["all", "random-pose", "fixed-pose", "moving"], "helps"
    )


def test_a_random_defense_is_attacked_and_not_judged(tmp_path):
    result = run_audit([RandomNoise], tmp_path / "audit")
    assert get_outcomes(result, RandomNoise) == {"all": "inconclusive"}
    assert result.rows[-1].deviation > 0.7 * result.row("none", "patch", threat="moving").deviation
