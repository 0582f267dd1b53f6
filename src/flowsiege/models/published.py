"""Published weights by name. The first record of a network is its default."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from flowsiege._utils.progress import log_message
from flowsiege.io.downloads import download_file, get_cache_directory

DRIVE = "https://drive.usercontent.google.com/download?export=download&confirm=t&id="
FREIBURG = "https://lmb.informatik.uni-freiburg.de/resources/binaries/cvpr22_adv_flow/"
RAFT_ARCHIVE = "https://dl.dropboxusercontent.com/s/4j4z58wuv8o0mfz/models.zip"
SCHRODI_METRIC = "KITTI 2015 training EPE at 384x1280 (Schrodi et al. 2022)"


@dataclass(frozen=True)
class Published:
    """The source, license and reported metrics of one published checkpoint."""

    network: str
    file: str
    url: str
    licence: str
    sha256: str = ""  # or a prefix of it; empty where the publisher gives none
    member: str | None = None  # of the zip archive at `url`
    scores: dict[str, float] = field(default_factory=dict)
    options: dict[str, str] = field(default_factory=dict)  # of the network, as these weights were trained
    allows_default: bool = True  # whether these weights may be loaded without --weights

    @property
    def path(self) -> Path:
        """The file's path in the cache."""
        return get_cache_directory() / self.file

    def fetch_file(self, check: Callable[[Path], object], *, quiet: bool) -> Path:
        """Return the cached file. A missing one is downloaded, silently if `quiet`, and passed to `check`."""
        if not self.path.exists():
            log_message(f"Downloading {self.file} from {self.url} (license: {self.licence})", quiet=quiet)
            download_file(self.url, self.path, check, member=self.member, sha256=self.sha256, quiet=quiet)
        return self.path


def create_hub_record(network: str, url: str, license_name: str, scores: dict[str, float]) -> Published:
    """Return the record of a file whose name may end in a prefix of its SHA-256, as in torch.hub.

    Args:
        network: The network's name.
        url: The file's address.
        license_name: The license of the weights.
        scores: The reported metrics by name.
    """
    file = url.rpartition("/")[2]
    suffix = Path(file).stem.rpartition("-")[2]
    is_hash = len(suffix) >= 8 and set(suffix) <= set("0123456789abcdef")
    return Published(network, file, url, license_name, suffix if is_hash else "", scores=scores)


def _create_nvidia_record(network: str, name: str, drive_id: str, epe: float | None = None) -> Published:
    license_name = "NVIDIA's agreement for the converted FlowNet2 weights, for research"
    scores = {SCHRODI_METRIC: epe} if epe else {}
    return Published(network, f"{name}_checkpoint.pth.tar", DRIVE + drive_id, license_name, scores=scores)


def _create_freiburg_record(network: str, name: str, **options: str) -> Published:
    license_name = "non-commercial, as its repository"
    return Published(network, f"{name}.pth", f"{FREIBURG}{name}.pth", license_name, options=options)


def _create_pwcnet_record(name: str) -> Published:
    url = f"https://github.com/NVlabs/PWC-Net/raw/master/PyTorch/{name}.pth.tar"
    return Published("pwcnet", f"{name}.pth.tar", url, "CC BY-NC-SA 4.0")


def _create_spynet_record(name: str) -> Published:
    url = f"http://content.sniklaus.com/github/pytorch-spynet/network-{name}.pytorch"
    return Published("spynet", f"network-{name}.pytorch", url, "non-commercial research")


def _create_raft_record(network: str, name: str, sha256: str = "") -> Published:
    license_name = "BSD-3-Clause, as its repository"
    return Published(network, f"{name}.pth", RAFT_ARCHIVE, license_name, sha256, f"models/{name}.pth")


def _create_torchvision_record(name: str, scores: dict[str, float]) -> Published:
    network = "raft-small" if "small" in name else "raft"
    url = "https://download.pytorch.org/models/"
    scores = {f"{key} (torchvision)": value for key, value in scores.items()}
    return create_hub_record(network, f"{url}{name}.pth", "BSD, as torchvision", scores)


def _label_training_epes(sintel: float, kitti: float) -> dict[str, float]:
    return {"Sintel clean training EPE": sintel, "KITTI 2015 training EPE": kitti}


WEIGHTS = {
    "flownetc": _create_nvidia_record("flownetc", "FlowNet2-C", "1elgK52N4EQVi5ywN2Ky4qWvweLh8RE2U", 11.50),
    "flownetc-retrained": _create_freiburg_record("flownetc", "larger_field_3x3_x0_l2"),
    "robust-flownetc": _create_freiburg_record("robust-flownetc", "RobustFlowNetC"),
    "robust-flownetc-adversarial": _create_freiburg_record(
        "robust-flownetc", "adv_kitti2012_robustFlow_ifgsm_l2_0.02"
    ),
    "flownets": _create_nvidia_record("flownets", "FlowNet2-S", "1FAjmmNMCzKH9PidATQSOX-Z1NHbvg0mK"),
    "flownet2": _create_nvidia_record("flownet2", "FlowNet2", "1LLYdnObBYzs7rDYYUCGscuC2nwO7y85I", 10.07),
    "pwcnet-things": _create_pwcnet_record("pwc_net_chairs"),
    "pwcnet-sintel": _create_pwcnet_record("pwc_net"),
    "pwcnet-adversarial": _create_freiburg_record(
        "pwcnet", "adv_kitti2012_pwcnet_ifgsm_l2_0.02", convention="attack2022"
    ),
    **{
        f"spynet-{name}": _create_spynet_record(name)
        for name in ("sintel-final", "sintel-clean", "kitti-final", "chairs-final", "chairs-clean")
    },
    **{
        f"raft-{name}": _create_raft_record("raft", f"raft-{name}")
        for name in ("things", "chairs", "sintel", "kitti")
    },
    "raft-adversarial": _create_freiburg_record("raft", "adv_kitti2012_raft_ifgsm_l2_0.02"),
    "raft-torchvision-things-v1": _create_torchvision_record(
        "raft_large_C_T_V1-22a6c225", _label_training_epes(1.4411, 5.0172)
    ),
    "raft-torchvision-things": _create_torchvision_record(
        "raft_large_C_T_V2-1bb1363a", _label_training_epes(1.3822, 4.5118)
    ),
    "raft-torchvision-sintel": _create_torchvision_record(
        "raft_large_C_T_SKHT_V2-ff5fadd5", {"Sintel clean test EPE": 1.819}
    ),
    "raft-torchvision-kitti": _create_torchvision_record(
        "raft_large_C_T_SKHT_K_V2-b5c70766", {"KITTI 2015 test Fl": 5.19}
    ),
    "raft-small": _create_raft_record(
        "raft-small", "raft-small", "c7d41b9cc88442bb8aa911dbb33086dac55a226394b142937ff22d5578717332"
    ),
    "raft-small-torchvision-v1": _create_torchvision_record(
        "raft_small_C_T_V1-ad48884c", _label_training_epes(2.1231, 7.6557)
    ),
    "raft-small-torchvision": _create_torchvision_record(
        "raft_small_C_T_V2-01064c6d", _label_training_epes(1.9901, 7.5978)
    ),
    "raft-flownetc-encoder": _create_freiburg_record(
        "raft-flownetc-encoder", "raft_flowNetCEnc_noSeparateContext"
    ),
}


def get_published_options(network: str, file: Path) -> dict[str, str]:
    """Return the options of `network`'s published weights that `file` is named after, with any suffix."""
    for record in list_published_weights(network).values():
        if record.options and file.name.startswith(Path(record.file).stem):
            return record.options
    return {}


def list_published_weights(network: str) -> dict[str, Published]:
    """Return the published weights of the network named `network`, by name."""
    return {name: record for name, record in WEIGHTS.items() if record.network == network}
