"""Recording an NVFlare job. Needs the `nvflare` extra."""

from importlib.util import find_spec

from fedaudit.support.errors import missing_extra

if find_spec("nvflare") is None:
    raise ImportError(str(missing_extra(__name__, "it", "nvflare")))

from fedaudit.nvflare.recorder import Recorder
from fedaudit.nvflare.site_recorder import SiteRecorder

__all__ = ["Recorder", "SiteRecorder"]
