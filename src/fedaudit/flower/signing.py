"""The client mod that signs a site's replies with its name, and the reading of that signature."""

from flwr.app import ConfigRecord, Context, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable

SIGNATURE_RECORD = "fedaudit"
SIGNATURE = "\nfedaudit site: "
"""A legacy reply is signed at the end of its status, after this."""
_KEY = "site"
_QUERIES_KEY = "queries"
_LEGACY_STATUSES = ("fitres", "evaluateres", "getparametersres", "getpropertiesres")


def task_of(message: Message) -> str:
    """Return a message's type without its action, such as "train" or "query"."""
    return message.metadata.message_type.partition(".")[0]


def is_query(message: Message) -> bool:
    return task_of(message) == MessageType.QUERY


def site_name(context: Context) -> str | None:
    """Return the `site` of the SuperNode's `--node-config`, or a simulation's `partition-id`."""
    config = context.node_config
    if _KEY in config:
        return str(config[_KEY])
    return f"client {config['partition-id']}" if "partition-id" in config else None


def site_name_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Sign each reply with the `site` of the SuperNode's `--node-config`. This is a client mod.

    Without that key it takes `partition-id`, which Flower's simulation sets. It also says how many
    queries the site has answered, from which a recorder learns of any that it missed.

    Args:
        message: The server's request.
        context: The node's context, which holds its name and its count of queries.
        call_next: The next mod, or the app.

    Returns:
        The app's reply, signed.
    """
    if is_query(message):
        counts = context.state.config_records.setdefault(SIGNATURE_RECORD, ConfigRecord())
        counts[_QUERIES_KEY] = int(str(counts.get(_QUERIES_KEY, 0))) + 1
    reply, name = call_next(message, context), site_name(context)
    if reply.has_content() and name is not None:
        # A legacy strategy never sees a record of ours, and might try to average a metric.
        if (status := _legacy_status(reply)) is not None:
            status["message"] = f"{status['message']!s}{SIGNATURE}{name}"
        else:
            signature = ConfigRecord({_KEY: name})
            kept = context.state.config_records.get(SIGNATURE_RECORD, ConfigRecord())
            if answered := kept.get(_QUERIES_KEY):
                signature[_QUERIES_KEY] = answered
            reply.content[SIGNATURE_RECORD] = signature
    return reply


def signature_of(reply: Message) -> str | None:
    """Return the name with which `site_name_mod` signed a reply, if it did."""
    if reply.has_content() and (status := _legacy_status(reply)) is not None:
        return str(status["message"]).partition(SIGNATURE)[2] or None
    name = _signed(reply, _KEY)
    return name if isinstance(name, str) else None


def queries_answered(reply: Message) -> int:
    """Return how many queries the site had answered, by `site_name_mod`'s count."""
    answered = _signed(reply, _QUERIES_KEY)
    return answered if isinstance(answered, int) else 0


def _signed(reply: Message, key: str) -> object:
    records = reply.content.config_records if reply.has_content() else {}
    return records[SIGNATURE_RECORD].get(key) if SIGNATURE_RECORD in records else None


def _legacy_status(reply: Message) -> ConfigRecord | None:
    records = (reply.content.config_records.get(f"{kind}.status") for kind in _LEGACY_STATUSES)
    return next((record for record in records if record is not None), None)
