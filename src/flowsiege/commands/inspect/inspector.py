"""Evaluating a patch while the outputs of the network's layers are recorded or replaced."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from torch import Tensor

from flowsiege.backends.base import CachedForward
from flowsiege.commands.inspect.features import Features
from flowsiege.commands.shared.placement import place_patches
from flowsiege.commands.shared.samples import create_evaluator
from flowsiege.config.studies import InspectConfig
from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.evaluation.controls import create_noise_patch
from flowsiege.evaluation.evaluator import Measurement, create_sample
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.models.layers import list_layers, observe_layers
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.structures.records import Sample
from flowsiege.threat_models.base import concatenate_parameters, render_attack

LayerOutputs = dict[tuple[str, int], Tensor]  # by layer and one-based call


class LayerInspector:
    """Evaluates pairs under a patch and its noise control, and collects the network's features.

    Args:
        config: Gives the poses, the metrics and the layers to replace.
        setup: With one target.
        patch: (4,h,w) RGBA in [0,1].

    Attributes:
        features: Those of all passes so far.
        replacements: For each further row, the layers to take from the pass with noise, joined by +.
    """

    def __init__(self, config: InspectConfig, setup: EvaluationSetup, patch: Tensor):
        self.network = setup.network
        (self.target,) = setup.targets
        self.evaluator = create_evaluator(config, setup.components)
        patches = {"noise": create_noise_patch(patch, config.seed), "patch": patch}
        self.threat_models = place_patches(config, setup.components, patches)
        self.features: Features = {}
        layers = list_layers(self.network)
        if not layers:
            raise InputError(f"{self.network.name} has no layers to inspect. Give a convolutional network.")
        self.replacements = _list_default_replacements(layers) if config.replace is None else config.replace
        self.replaced_layers = {layer for names in self.replacements for layer in names.split("+")}
        if unknown_layers := self.replaced_layers - layers.keys():
            raise create_unknown_name_error("layer", min(unknown_layers), layers)

    def evaluate_pair(self, clean: Batch) -> Iterator[Sample]:
        """Yield the samples of the pair `clean`: unattacked, under each patch, and with each replacement."""
        evaluator, label = self.evaluator, self.target.label
        clean_flow, _ = self._record_features("clean", clean)
        cached = CachedForward(self.target.model, clean, clean_flow)
        yield create_sample(clean, label, "none", [evaluator.measure_clean(cached)])
        measurements: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
        for draw in evaluator.sample_draws(self.threat_models["patch"], clean):
            parameters = concatenate_parameters([draw], clean.frame1.device)
            control = render_attack(self.threat_models["noise"], clean, parameters)
            flow, noise_outputs = self._record_features("noise", control)
            measurements["noise", ""] += evaluator.measure_flow(cached, control, flow, parameters)
            attacked = render_attack(self.threat_models["patch"], clean, parameters)
            flow, _ = self._record_features("patch", attacked)
            measurements["patch", ""] += evaluator.measure_flow(cached, attacked, flow, parameters)
            for names in self.replacements:
                flow = self._replace_features(attacked, names.split("+"), noise_outputs)
                measurements["patch", names] += evaluator.measure_flow(cached, attacked, flow, parameters)
        for (attack, names), by_draw in measurements.items():
            settings = {"replaced": names} if names else {}
            yield create_sample(clean, label, attack, by_draw, **settings)

    def _record_features(self, kind: str, pair: Batch | AttackedBatch) -> tuple[Tensor, LayerOutputs]:
        """Add to `features`. Return the flow and, if `kind` is noise, the outputs of `replaced_layers`."""
        outputs: LayerOutputs = {}

        def record_output(layer: str, call: int, output: Tensor) -> None:
            if _is_recorded_call(call):
                by_kind = self.features.setdefault(layer if call == 1 else f"{layer}, call {call}", {})
                by_kind.setdefault(kind, []).append(output[0].mean((1, 2)).float().cpu())
            if kind == "noise" and layer in self.replaced_layers:
                outputs[layer, call] = output.clone()

        with observe_layers(self.network, record_output):
            return self.target.model.compute_flow(pair.frame1, pair.frame2), outputs

    def _replace_features(self, pair: AttackedBatch, layers: list[str], outputs: LayerOutputs) -> Tensor:
        """Return the flow of `pair`, with what `layers` compute replaced by their `outputs`."""

        def replace_output(layer: str, call: int, _: Tensor) -> Tensor | None:
            return outputs[layer, call].clone() if layer in layers and (layer, call) in outputs else None

        with observe_layers(self.network, replace_output):
            return self.target.model.compute_flow(pair.frame1, pair.frame2)


def _list_default_replacements(layers: Collection[str]) -> list[str]:
    """Return those of Schrodi et al. 2022 that `layers` allow."""
    if "corr" not in layers:
        return []
    return ["corr", "conv_redir", "corr+conv_redir"] if "conv_redir" in layers else ["corr"]


def _is_recorded_call(call: int) -> bool:
    """A layer may run once per frame, level or iteration; the first 5 calls and every 12th are recorded."""
    return call <= 5 or call % 12 == 0
