"""NVFlare's components through which a site sends what no task and no event shows."""

from collections.abc import Iterable

BETWEEN_SITES = "messages between sites"
_UNSEEN_CHANNELS = {
    "nvflare.app_common.ccwf.": BETWEEN_SITES,
    "nvflare.app_opt.p2p.": BETWEEN_SITES,
    "nvflare.app_common.logging.": "logs",
    "nvflare.app_common.streamers.": "streams",
}


def unseen_channels(components: Iterable[object]) -> list[str]:
    """Return the name of each channel that one of these components opens."""
    names = (
        name
        for component in components
        for package, name in _UNSEEN_CHANNELS.items()
        if is_from(package, component)
    )
    return list(dict.fromkeys(names))


def is_from(package: str, component: object) -> bool:
    """Return whether a component's class, or one of its bases, is in a package."""
    return any(kind.__module__.startswith(package) for kind in type(component).__mro__)
