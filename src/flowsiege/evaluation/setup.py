"""What is under test: a network, its defenses, and the user's parts of the attack and the evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from flowsiege.attacks.objective import Target
from flowsiege.defenses.base import Preprocessing
from flowsiege.defenses.defended import Defended
from flowsiege.metrics.base import Metric
from flowsiege.models.base import FlowModel
from flowsiege.models.ensemble import Ensemble
from flowsiege.structures.flow_inputs import FlowFunction
from flowsiege.structures.threats import FixedPose
from flowsiege.threat_models.base import ThreatModel
from flowsiege.transforms.base import TransformLike
from flowsiege.transforms.shapes import Area


@dataclass(frozen=True)
class DefendedModel:
    """The network with one defense, or with none.

    Attributes:
        label: Names its rows.
        slug: Names its files.
        model: The network, with the defense.
        defense: The defense alone.
    """

    label: str
    slug: str
    model: FlowModel
    defense: Preprocessing | None

    @property
    def description(self) -> str:
        """The defense with its settings, as `--defense` takes it."""
        return self.defense.format_settings() if self.defense else "none"

    def replace_network(self, network: FlowModel) -> "DefendedModel":
        """Return the same defense in front of another `network`."""
        return replace(self, model=Defended(network, self.defense) if self.defense else network)


@dataclass(frozen=True)
class Components:
    """The tensors and functions that a command's options name.

    Attributes:
        loss: Replaces the attack's own.
        target: As in `Objective`, and likewise `mask`.
        region: As in `PatchPlacement`, and likewise `patch_transforms`.
        frame_transforms: As in `ThreatModel`.
        alpha: (1,h,w): the shape of the patches to train.
        patch: (4,h,w): a patch to evaluate.
        pose: The pose that the file of `patch` records.
        metrics: Computed beside the built-in ones.
        attacks: Attack functions, by the name of their rows.
        threat_models: The untrained threat models, by the name of their rows.
        hashes: The entries of the cache key that identify all these.
        has_python_attacks: Whether an attack is a Python object, which no hash or probe can verify.
    """

    loss: FlowFunction | None = None
    target: Target | None = None
    mask: Area | None = None
    region: Area | None = None
    patch_transforms: Sequence[TransformLike] = ()
    frame_transforms: Sequence[TransformLike] = ()
    alpha: Tensor | None = None
    patch: Tensor | None = None
    pose: FixedPose | None = None
    metrics: Sequence[Metric] = ()
    attacks: dict[str, Callable[..., Any]] = field(default_factory=dict)
    threat_models: dict[str, ThreatModel] = field(default_factory=dict)
    hashes: dict[str, str] = field(default_factory=dict)
    has_python_attacks: bool = False

    def get_attack_options(self) -> dict[str, Any]:
        """Return what an attack must know of the evaluation, as keyword arguments; None where not given."""
        return {
            "loss": self.loss,
            "target": self.target,
            "mask": self.mask,
            "frame_transforms": self.frame_transforms or None,
        }

    def list_modules(self) -> list[nn.Module]:
        """Return the losses, metrics and transforms that are modules, and so have a device."""
        functions = [metric.function for metric in self.metrics]
        parts = [self.loss, *functions, *self.patch_transforms, *self.frame_transforms]
        return [part for part in parts if isinstance(part, nn.Module)]


@dataclass(frozen=True)
class EvaluationSetup:
    """Everything that a command has loaded.

    Attributes:
        network: The evaluated network.
        targets: That network with each defense.
        device: Of all modules.
        others: The networks that attacks are trained on. Default: `network`.
        has_python_objects: Whether the caller passed modules or functions, and not only names.
        components: The user's parts of the attack and the evaluation.
    """

    network: FlowModel
    targets: list[DefendedModel]
    device: torch.device
    others: list[FlowModel]
    has_python_objects: bool = False
    components: Components = field(default_factory=Components)

    @property
    def source(self) -> FlowModel:
        """The undefended model that attacks are trained on."""
        return combine_networks(self.others or [self.network])

    @property
    def defenses(self) -> list[Preprocessing]:
        """The defense of each target that has one."""
        return [target.defense for target in self.targets if target.defense]

    def get_attacked_model(self, target: DefendedModel | None) -> DefendedModel:
        """Return `source` with the defense of `target`, or with none."""
        if target and not self.others:
            return target
        return (target or DefendedModel("none", "none", self.network, None)).replace_network(self.source)


def combine_networks(networks: Sequence[FlowModel]) -> FlowModel:
    """Return the one of `networks`, or their ensemble."""
    return Ensemble(networks) if len(networks) > 1 else networks[0]
