from .base import Compose as Compose
from .base import Transform as Transform
from .compositing import composite_patches as composite_patches
from .corruptions import corrupt_frames as corrupt_frames
from .photometric import RandomLighting as RandomLighting
from .poses import create_pose as create_pose
from .shapes import create_alpha as create_alpha
