"""A client mod with which a site records itself."""

import os
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable

from fedaudit.support.errors import InputError


class SiteRecorder:
    """A client mod that keeps the models which this site receives and sends, and lists all else.

    `fedaudit site` then needs nothing from the server. It works under both of Flower's interfaces
    and changes no message. List it after `secaggplus_mod`, which masks the update, and before any
    mod that clips or adds noise. What cannot be written is logged as an error.

    Args:
        directory: A folder at the site. Each run gets a folder in it, named by site and run.
        sites: How many sites the federation has, which Flower does not tell a client.
        rounds: How many rounds are planned, by default the run's `num-server-rounds`. The
            recording is finished once the site has been sent the last round's model to evaluate.
        weight_key: The metric in which a reply gives its weight.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        sites: int,
        rounds: int | None = None,
        weight_key: str = "num-examples",
    ) -> None:
        for name, value, least in (("sites", sites, 2), ("rounds", rounds or 1, 1)):
            if not isinstance(value, int) or value < least:
                raise InputError.at(
                    name, f"it is {value!r}", f"Give a whole number from {least} up"
                )
        self._directory = Path(directory).expanduser()
        self._sites, self._rounds, self._weight_key = sites, rounds, weight_key

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        # Flower starts a process for each message, and those that only exchange keys for secure
        # aggregation never get here. They are spared the import of PyTorch.
        from fedaudit.flower.site_exchange import SiteExchange

        exchange = SiteExchange(self._directory, self._sites, self._rounds, self._weight_key)
        return exchange.record(message, context, call_next)
