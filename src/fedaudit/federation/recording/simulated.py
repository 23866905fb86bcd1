"""Recording a simulated federation, in the format of a real one."""

from collections.abc import Sequence

from torch import Tensor

from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.federation.simulator import Simulator


def record_simulation(simulator: Simulator, writer: RecordingWriter, names: Sequence[str]) -> None:
    """Train a federation with a server and write its rounds. `names` are its clients', in order."""
    network, layout = simulator.network, simulator.network.layout
    state = network.load(network.initial).state_dict()
    travels = {state[name].data_ptr() for name in layout.by_name}
    frozen = {name: array for name, array in state.items() if array.data_ptr() not in travels}

    def whole(weights: Tensor) -> dict[str, Tensor]:
        return frozen | layout.unpack(weights)

    is_masked = simulator.settings.secure_aggregation
    if is_masked:
        writer.keep_no_updates()
    with writer:
        for played in simulator:
            sent = zip(played.senders, played.sent, played.counts, strict=True)
            updates = [Update(names[c], layout.unpack(row), n, form="model") for c, row, n in sent]
            updates += [Update(names[client], None, 0) for client in played.left_out]
            before, after = whole(played.before[0]), whole(played.after[0])
            writer.add_round(
                played.number,
                before,
                after,
                updates,
                notes=played.notes,
                secure_aggregation=is_masked,
            )
