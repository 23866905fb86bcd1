"""The page that sets true records beside their reconstructions. It is never part of a report."""

import base64
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fedaudit.jobs.runner import Runner
from fedaudit.questions.reconstruction.game import ReconstructionGame
from fedaudit.questions.reconstruction.likeness import first_inputs
from fedaudit.report.formatting import observer_name
from fedaudit.report.page.document import render
from fedaudit.support.arrays import Array
from fedaudit.support.files import MAX_RESULT_BYTES, read_limited
from fedaudit.support.outputs import FileKind

_RECORDS_SHOWN = 12
_VALUES_SHOWN = 40


@dataclass(frozen=True)
class Shown:
    """A record as an image, or else as text."""

    png_base64: str = ""
    text: str = ""


@dataclass(frozen=True)
class Example:
    true: Shown
    guess: Shown
    own: Shown
    ratio: float


def _is_unsealed_page(path: Path) -> bool:
    content = read_limited(path, MAX_RESULT_BYTES).strip()
    return b"<title>Rebuilt records: " in content and content.endswith(b"</html>")


PICTURE_PAGE = FileKind("page of rebuilt records", _is_unsealed_page, private=True)


def write_pictures(path: Path, game: ReconstructionGame, runner: Runner) -> None:
    """Write a page that shows some members for each attack, from the best rebuilt to the worst."""
    page = render("pictures.html.jinja", sections=dict(_sections(game, runner)))
    PICTURE_PAGE.write(path, f"{page}\n<!-- {PICTURE_PAGE.seal} -->\n".encode())


def _sections(game: ReconstructionGame, runner: Runner) -> Iterator[tuple[str, list[Example]]]:
    recipe = game.attacker.recipe
    own = first_inputs(game.attacker.records(), recipe.model.takes_ids[0])
    show = _shower(own, recipe.model.decode)
    for attempt in game.attempts:
        outputs = runner.run(attempt.jobs)
        found = [
            (float(output["ratio"][place]), job, place)
            for job in attempt.jobs
            if "at" in (output := outputs[job])
            for place in np.flatnonzero(job.target.mask[output["at"]] & (output["guess"] >= 0))
        ]
        found.sort(key=lambda each: each[0])
        examples = []
        for rank in np.unique(
            np.linspace(0, len(found) - 1, min(len(found), _RECORDS_SHOWN), dtype=int)
        ):
            ratio, job, place = found[rank]
            output, candidates = outputs[job], job.target.candidate_set.candidates(recipe.dataset)
            true = first_inputs(candidates.take(output["at"][[place]]), recipe.model.takes_ids[0])
            records = true[0], output["guesses"][output["guess"][place]], own[output["own"][place]]
            examples.append(Example(show(records[0]), show(records[1]), show(records[2]), ratio))
        if examples:
            yield f"{attempt.name}, by {observer_name(attempt.observer)}", examples


def _shower(own: Array, decode: Callable[[Array], str]) -> Callable[[Array], Shown]:
    low, high = float(own.min()), float(own.max())

    def show(record: Array) -> Shown:
        if record.dtype.kind == "i":
            return Shown(text=decode(record[record >= 0]))
        if record.ndim < 3:
            return Shown(text=" ".join(f"{x:.2g}" for x in record.ravel()[:_VALUES_SHOWN]))
        image = record[:, record.shape[1] // 2] if record.ndim > 3 else record
        pixels = (255 * (image - low) / (high - low or 1)).clip(0, 255).astype(np.uint8)
        content = io.BytesIO()
        Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0]).save(
            content, "PNG"
        )
        return Shown(base64.b64encode(content.getvalue()).decode())

    return show
