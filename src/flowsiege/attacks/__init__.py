"""Attacks as functions from tensors to tensors. They write no file and change no global state.

The public names are in `__init__.pyi`. `flowsiege perturb` offers each Lp-bounded attack listed there.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
