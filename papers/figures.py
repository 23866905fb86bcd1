"""The papers' plots, as SVG files beside their tables."""

import io
from collections.abc import Mapping, Sequence

import matplotlib as mpl
from matplotlib.figure import Figure

from fedaudit.support.exhibits import Series

_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "papers", "axes.grid": True, "grid.alpha": 0.3}
_LINES = (("#2b333d", "-"), ("#0072b2", "--"), ("#d55e00", "-."), ("#008a65", ":"))
_MOST_COLUMNS = 3


def plot(panels: Mapping[str, Sequence[Series]], x_label: str, y_label: str) -> str:
    """Return an SVG with a panel for each title. A band shows a series' interval."""
    columns = min(len(panels), _MOST_COLUMNS)
    rows = -(-len(panels) // columns)
    with mpl.rc_context(_STYLE):
        figure = Figure((9, 0.9 + 2.4 * rows), layout="constrained")
        grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
        for axes, (title, curves) in zip(grid.flat, panels.items(), strict=True):
            axes.set_title(title)
            for curve, (colour, dashes) in zip(curves, _LINES, strict=False):
                axes.plot(curve.x, curve.y, dashes, color=colour, label=curve.name)
                axes.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.12, lw=0)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
        figure.supxlabel(x_label, size="medium")
        figure.supylabel(y_label, size="medium")
        figure.savefig(
            text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None}
        )
    return text.getvalue()
