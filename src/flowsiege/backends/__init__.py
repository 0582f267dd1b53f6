"""Running a model on attacked versions of one clean batch, as fast as the device allows.

No model, defense or threat model depends on this package. What it does not know, it calls as a plain module.
"""

from flowsiege.backends.base import CachedForward
from flowsiege.backends.dispatch import cache_forward

__all__ = ["CachedForward", "cache_forward"]
