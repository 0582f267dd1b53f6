"""The Lp-bounded attacks on given pairs: each one that the package's `__init__.pyi` lists."""

from typing import Any

from flowsiege import attacks

_EXPORTS = (getattr(attacks, name) for name in dir(attacks))
PERTURBATION_ATTACKS: dict[str, Any] = {
    attack.method.name: attack for attack in _EXPORTS if hasattr(attack, "method")
}
