from .base import ThreatModel as ThreatModel
from .base import render_attack as render_attack
from .base import sample_batch_parameters as sample_batch_parameters
from .patch import PatchThreatModel as PatchThreatModel
from .perturbation import PerturbationThreatModel as PerturbationThreatModel
from .placement import PatchPlacement as PatchPlacement
