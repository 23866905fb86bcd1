"""NVFlare's components through which a site sends what no task and no event shows."""

from collections.abc import Iterable, Iterator
from logging import Logger

from fedaudit.federation.recording.extras import UNSEEN

_BETWEEN_SITES = "messages between sites"
_UNSEEN_CHANNELS = {
    "nvflare.app_common.ccwf.": _BETWEEN_SITES,
    "nvflare.app_opt.p2p.": _BETWEEN_SITES,
    "nvflare.app_common.logging.": "logs",
    "nvflare.app_common.streamers.": "streams",
}


def unseen_channels(
    components: Iterable[object], log: Logger
) -> Iterator[tuple[dict[str, object], bool]]:
    """Log each channel that these components open, and yield what a recording notes of it.

    With it comes whether a site receives by the channel. Otherwise it sends.
    """
    names = (
        name
        for component in components
        for package, name in _UNSEEN_CHANNELS.items()
        if is_from(package, component)
    )
    for name in dict.fromkeys(names):
        log.error("RECORDING INCOMPLETE: the job's %s are not recorded.", name)
        yield {name: UNSEEN}, False
        if name == _BETWEEN_SITES:
            yield {name: UNSEEN}, True


def is_from(package: str, component: object) -> bool:
    """Return whether a component's class, or one of its bases, is in a package."""
    return any(kind.__module__.startswith(package) for kind in type(component).__mro__)
