from .base import FlowModel as FlowModel
from .ensemble import Ensemble as Ensemble
from .foreign import Foreign as Foreign
from .loading import load_model as load_model
