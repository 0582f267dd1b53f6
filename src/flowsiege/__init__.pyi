from .api import (
    audit,
    corrupt,
    defend,
    evaluate,
    export,
    flow,
    inspect,
    list,
    locate,
    patch,
    patterns,
    perturb,
    report,
    train,
    transfer,
    tune,
)
from .structures.batch import Batch
from .errors import InputError
from .models.foreign import Foreign
from .models.base import FlowModel
from .datasets.discovery import open_data
from .defenses.base import Preprocessing
from .defenses.chain import Chain
from .defenses.defended import Defended
from .defenses.guard import Guard
from .defenses.ilp import ILP
from .defenses.lgs import LGS
from .defenses.smoothing import JPEG, TV
from .io.flows import read_flow, write_flow
from .io.images import read_image
from .io.patches import read_patch
from .models.loading import load_model
from .runs.comparison import Comparison
from .runs.record import Result, load_result
from .sweeps.reproducing import reproduce
from .sweeps.sweeping import sweep

__all__ = [
    "ILP", "JPEG", "LGS", "TV", "Batch", "Chain", "Comparison", "Defended", "FlowModel", "Foreign", "Guard",
    "InputError",
    "Preprocessing", "Result", "audit", "corrupt", "defend", "evaluate", "export", "flow", "inspect", "list",
    "load_model", "load_result", "locate", "open_data", "patch", "patterns", "perturb", "read_flow",
    "read_image", "read_patch", "report", "reproduce", "sweep", "train", "transfer", "tune", "write_flow",
]  # fmt: skip
