"""The attributes of a defense follow its current settings, also through wrappers."""

import pytest
import torch
from helpers import TinyNet, Wrapper, create_frames
from torch import nn

import flowsiege
from flowsiege import ILP, JPEG, LGS, Batch, Chain, Defended, Guard, InputError
from flowsiege.attacks import select_recipe
from flowsiege.backends import cache_forward
from flowsiege.defenses.registry import load_defense


@pytest.mark.parametrize(
    "wrap",
    [nn.Sequential, Wrapper, lambda inner: nn.Sequential(nn.Identity(), nn.Sequential(Wrapper(inner)))],
)
@pytest.mark.parametrize("defense", [LGS(threshold=0.1, strength=2.3), ILP(), Chain(JPEG(), LGS())])
def test_wrapper_has_the_thesis_recipe_of_its_defense(wrap, defense):
    wrapped = load_defense(wrap(defense))
    assert select_recipe("thesis", wrapped) == select_recipe("thesis", defense)
    assert wrapped.order == defense.order


def test_subclass_and_hook_are_not_described(compact):
    class Darkening(Guard):
        def forward(self, frames):
            return frames / 2

    hooked = LGS()
    pair = create_frames()
    assert hooked.is_described
    hooked.register_forward_hook(lambda _, __, output: output.flip(3))
    for defense in Darkening(), hooked, Chain(hooked):
        assert not defense.is_described
        model, attacked = Defended(compact, defense), [frame.clone() for frame in pair]
        footprint = torch.zeros_like(pair[0][:, 0], dtype=torch.bool)
        footprint[:, 8:16, 8:16] = True
        attacked[0][..., 8:16, 8:16] = 1
        flow = cache_forward(model, Batch(*pair))(*attacked, footprint)
        torch.testing.assert_close(flow, model(*attacked), atol=1e-3, rtol=1e-3)
    assert load_defense(Darkening()).pair(*pair)[1].equal(pair[1] / 2)


def test_assigned_setting_is_validated_and_takes_effect():
    defense = LGS()
    pair = create_frames()
    chain = Chain(defense)
    model = Defended(TinyNet(), chain)
    defense.threshold = 1.0
    assert model(*pair).equal(TinyNet()(*pair))
    assert "threshold=1," in model.name
    with pytest.raises(InputError, match="overlap"):
        defense.block = 3
    assert defense.block == 15
    chain.layers.append(ILP())
    assert chain.name == "lgs+ilp"
    model.defense = JPEG()
    assert model(*pair).equal(TinyNet()(*map(JPEG(), pair)))


def test_guard_limits_follow_its_settings_and_writes_through_data():
    network = flowsiege.load_model()
    guard = Guard()
    pair = create_frames()
    model = Defended(network, guard)
    model(*pair)
    guard.quantile = 0.3
    expected = Defended(network, Guard(quantile=0.3))(*pair)
    assert model(*pair).equal(expected)
    network.conv3[0].weight.data.mul_(0.5)
    torch.testing.assert_close(model(*pair), Defended(network, Guard(quantile=0.3))(*pair))
