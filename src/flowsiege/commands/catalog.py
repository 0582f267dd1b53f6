"""`flowsiege list`: what can be chosen, by kind."""

import tomllib
from pathlib import Path

from flowsiege._utils.files import read_text
from flowsiege._utils.plugins import list_entry_points
from flowsiege.attacks.registry import PERTURBATION_ATTACKS
from flowsiege.defenses.chain import as_preprocessing
from flowsiege.defenses.registry import DEFENSES
from flowsiege.models.published import WEIGHTS, Published
from flowsiege.models.registry import NETWORKS, Network

PAPERS_DIRECTORY = Path(__file__).parents[1] / "config/papers"


def _describe_network(network: Network) -> str:
    defaults = network.options().model_dump()
    return "; ".join([network.summary, *(f"{key}={value}" for key, value in defaults.items())])


def _describe_weights(record: Published) -> str:
    metrics = (f"{name} {value}" for name, value in record.scores.items())
    source = f"{record.file}, cached" if record.path.exists() else f"{record.file} from {record.url}"
    return "; ".join([f"for {record.network}", source, f"license: {record.licence}", *metrics])


def _get_sort_key(file: Path) -> tuple[str, float]:
    kind, _, number = file.stem.rpartition("-")
    return kind, float(number)


def list_paper_files() -> dict[str, Path]:
    """Return the sweep file of each result of the papers, by its name."""
    return {file.stem: file for file in sorted(PAPERS_DIRECTORY.glob("*.toml"), key=_get_sort_key)}


def build_catalog() -> dict[str, dict[str, str]]:
    """Return the description of everything that can be chosen, by kind and then by name."""
    return {
        "networks": {name: _describe_network(network) for name, network in NETWORKS.items()}
        | list_entry_points("networks")
        | {"MODULE:CALLABLE": "A custom network", "ptlflow:NAME": "Any of ptlflow's, if it is installed"},
        "weights": {name: _describe_weights(record) for name, record in WEIGHTS.items()},
        "defenses": {"none": "The undefended network"}
        | {name: as_preprocessing(build()).format_settings() for name, build in DEFENSES.items()}
        | list_entry_points("defenses"),
        "attacks": {
            "noise": "A patch of uniform noise: the control",
            "stripes": "Black and white stripes, 2 px wide",
            "blind": "A patch found by random search, without a gradient",
            "patch": "A patch trained without the defense",
            "adaptive": "A patch trained through the defense",
            "checkerboard": "Black and white squares, 2 px wide",
        }
        | {name: attack.method.summary.rstrip(".") for name, attack in PERTURBATION_ATTACKS.items()}
        | {"universal": "One perturbation for all pairs"},
        "recipes": {
            "auto": "Screens striped initializations, then maximizes the deviation at several resolutions",
            "thesis": "Lis 2022: cosine loss, clipped or sign steps, black initialization",
            "blind": "Random search over squares and stripes, which needs no gradient",
        },
        "reproductions": {
            name: tomllib.loads(read_text(file))["title"] for name, file in list_paper_files().items()
        },
        "data": {
            "KITTI 2015": "training/image_2, with flow_occ or flow_noc",
            "KITTI 2012": "training/colored_0 or image_0, with flow_occ or flow_noc",
            "KITTI raw": "DATE/DATE_drive_NNNN_sync/image_02/data, or prepared as DATE_drive_NNNN_sync_02",
            "Sintel": "training/clean or final, with flow",
            "FlyingChairs": "data/NNNNN_img1.ppm",
            "FlyingThings3D": "frames_cleanpass or frames_finalpass, with optical_flow",
            "Middlebury": "other-data, with other-gt-flow",
            "HD1K": "hd1k_input, with hd1k_flow_gt",
            "Spring": "train/NNNN/frame_left, with flow_FW_left",
            "video": "A video, or a directory of videos",
            "frames": "Any directory of images, in natural order",
            "generated": "The default: streets and drifting shapes with exact ground truth",
        },
    }
