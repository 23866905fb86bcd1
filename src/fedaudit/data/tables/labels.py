"""A table's label columns, read as the task asks: a class, several flags, or numbers."""

import numpy as np

from fedaudit.data.dataset import TargetKind
from fedaudit.data.limits import MAX_CLASSES
from fedaudit.data.naming import GAPS, TRUTH, Named, fold, name_categories, plural
from fedaudit.data.settings import DataSettings
from fedaudit.data.tables.headers import FEW_VALUES, header_words, survival_headers
from fedaudit.data.tables.numbers import NumberReader, readings
from fedaudit.data.tables.quantities import split_quantity
from fedaudit.data.tables.table import Table
from fedaudit.data.tables.tags import is_collection, split_tags
from fedaudit.data.targets import Targets, in_order
from fedaudit.support.arrays import Floats
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults

OUTCOME_MEASURES = frozenset(
    {"days", "stay", "los", "duration", "cost", "costs", "price", "charges", "progression"}
)
"""Words in the names of measurements that models are often trained to predict."""
FLAGS = TRUTH | {"checked": True, "unchecked": False}
"""The words for yes and no in a label, with those of REDCap's tick boxes."""
_MEASURES = OUTCOME_MEASURES | {"time", "hours", "weeks", "months", "years", "age", "length"}
_MEASURES |= {"amount", "count", "weight", "dose", "rings"}
_CODES = frozenset({"class", "label", "category", "code", "diagnosis", "dx", "icd", "id", "type"})
_CODES |= {"group", "band", "grade", "stage", "icd9", "icd10", "icd11", "drg", "cpt"}
_LEAST_MEASURED = 5
_BLANK_LABELS = 'Fill it in, or set data.blank_labels to the label that it means, or to "skip"'


def read_labels(
    table: Table, settings: DataSettings, reads: TargetKind, notes: list[str]
) -> tuple[Named, Targets | None]:
    """Return the classes, or else the strata and the targets."""
    faults: list[Fault] = []
    headers = []
    if reads == "tokens" and not settings.labels:
        return Named(np.zeros(len(table), dtype=np.int64), ("all",)), None
    if not settings.labels and not table.find("label") and not table.find("label (1)"):
        remedy = f"Set data.label to one of: {', '.join(table.headers[:40])}"
        raise InputError.at(table.place, "no column is named as the label", remedy)
    for name in settings.labels or ["label"]:
        with collect_into(faults):
            headers.append(table.require(name, "data.label"))
    if len(set(headers)) < len(headers):
        faults.append(Fault("data.label", "it names a column twice", "Name each once"))
    raise_faults(faults)
    if reads not in ("flags", "numbers"):
        return _classes(table, headers, settings, notes), None
    if reads == "flags" and len(headers) == 1 and not is_flag(table, headers[0]):
        targets = _tags(table, headers[0], settings)
    else:
        numbers, columns = NumberReader(table, settings.decimal, settings.missing), []
        for header in headers:
            with collect_into(faults):
                columns.append(_target(table, header, numbers, reads))
        raise_faults(faults)
        targets = Targets(np.column_stack(columns).astype(np.float32), tuple(headers))
    if blank := int(np.isnan(targets.values).sum()):
        notes.append(f"{plural(blank, 'blank label')}: left out of the loss and of the figures.")
    if len(headers) == 1 and (pair := survival_headers(table)) and headers[0] in pair:
        notes.append(survival_note(*pair))
    return targets.strata(), targets


def filled(table: Table, header: str, role: str) -> list[str]:
    """Return the column's cells, none of which may be missing."""
    cells: list[str] = table[header].tolist()
    # NA is also a region.
    missing = GAPS - {"na"} if role == "site" else GAPS
    if gaps := {text for text in set(cells) if fold(text) in missing}:
        where = np.array([text in gaps for text in cells])
        remedy = _BLANK_LABELS if role == "label" else "Fill it in, or remove the row"
        raise table.error(header, where, f"the {role} is missing", remedy)
    return cells


def is_flag(table: Table, header: str) -> bool:
    """Tell whether a column holds only yes and no, blanks, and -1 for uncertain."""
    return all(
        fold(text) in FLAGS or set(readings(text).values()) in ({0}, {1}, {-1})
        for text in _present(table, header)
    )


def is_measurement(table: Table, header: str) -> bool:
    """Tell whether a column's numbers are amounts, as against the codes of classes."""
    if not (values := _numbers(table, header)):
        return False
    words = set(header_words(header))
    if words & _CODES:
        return _is_continuous(table, header)
    is_whole = all(value.is_integer() for value in values)
    is_enumeration = is_whole and min(values) in (0, 1) and len(values) > max(values) - min(values)
    is_scale = len(values) > FEW_VALUES and not (is_enumeration and len(values) <= len(table) / 4)
    return bool(words & _MEASURES) or is_scale


def _numbers(table: Table, header: str) -> set[float]:
    """Return a column's different numbers, or none unless it has several and nothing else."""
    texts = _present(table, header)
    found = list(map(readings, texts))
    if len(texts) > FEW_VALUES and not all(found):  # A few such cells as `>7` are bands.
        found = [readings(own.digits if (own := split_quantity(text)) else text) for text in texts]
    if len(found) < _LEAST_MEASURED or not all(found):
        return set()
    return {next(iter(reading.values())) for reading in found}


def _is_continuous(table: Table, header: str) -> bool:
    """Tell amounts with fractions from codes with a decimal point, which recur and lie apart."""
    values = _numbers(table, header)
    if len(values) <= FEW_VALUES or all(value.is_integer() for value in values):
        return False
    steps = np.diff(sorted(values))
    is_coded = _CODES.intersection(header_words(header)) - {"label"}
    is_dense = not is_coded and np.median(steps) < 1.5 * steps.min()
    return bool(is_dense) or len(values) > len(table) / 4


def is_tag_list(table: Table, header: str) -> bool:
    """Tell whether cells such as `Edema|Mass` join labels that also occur apart."""
    cells = [text for text in _present(table, header) if not readings(text)]
    lists = list(split_tags(cells).values())
    if not any(len(tags) > 1 for tags in lists):
        return False
    # Commas also occur in the name of one class, as in "Diabetes, type 2".
    has_bars = any("|" in text or is_collection(text) for text in cells)
    return len({fold(tag) for tags in lists for tag in tags}) < len(lists) + has_bars


def other_task(table: Table, settings: DataSettings) -> str:
    """Return a message if a label that is read as classes looks like that of another task."""
    header = table.find(next(iter(settings.labels), "label"))
    for fits, kind, task in (
        (is_measurement, "a measurement", "regression"),
        (is_tag_list, "lists of labels", "multi-label"),
    ):
        if header and fits(table, header):
            return f"The label '{header}' looks like {kind}. Set task.name = \"{task}\"."
    return ""


def survival_note(time: str, event: str) -> str:
    return (
        f"The columns '{time}' and '{event}' look like survival data, where a time may be cut "
        "short before the event. Predicting one of them is another task. For a survival model, "
        "list both in data.label, and name your own task in task.name."
    )


def _present(table: Table, header: str) -> set[str]:
    return {text for text in table.coded(header).names if fold(text) not in GAPS}


def _classes(table: Table, headers: list[str], settings: DataSettings, notes: list[str]) -> Named:
    if len(headers) > 1:
        cause = f"it names {len(headers)} columns, and in this task a record has one class"
        remedy = 'Name one, or set task.name to "multi-label" or "regression"'
        raise InputError.at("data.label", cause, remedy)
    (header,) = headers
    labels = name_categories(filled(table, header, "label"))
    if (pair := survival_headers(table)) and header in pair:
        notes.append(survival_note(*pair))
    if not settings.classes and _is_continuous(table, header):
        cause = f"it looks like a measurement, and would make {len(labels.names):,} classes"
        remedy = 'Set task.name = "regression", or if they are classes list them in data.classes'
        raise InputError.at(f"{table.place}, column '{header}'", cause, remedy)
    return labels


def _target(table: Table, header: str, numbers: NumberReader, reads: TargetKind) -> Floats:
    values, is_text = numbers.read(header)
    numbers.check_percentages(header, values)
    values[is_text] = [FLAGS.get(fold(text), np.inf) for text in table[header][is_text].tolist()]
    if reads == "flags":
        if (is_odd := ~np.isin(values, (0, 1)) & ~np.isnan(values)).any():
            remedy = "Write 1, 0 or a blank for unknown. Say in data.uncertain_labels what -1 means"
            raise table.error(header, is_odd, "{} says neither yes nor no", remedy)
    elif (is_odd := np.abs(values) > np.finfo(np.float32).max).any():
        remedy = "Write a finite number, or 1 and 0 for an event"
        raise table.error(header, is_odd, "{} is no number that this task can predict", remedy)
    elif (is_gap := np.isnan(values)).any():
        raise table.error(header, is_gap, "the label is missing", _BLANK_LABELS)
    return values


def _tags(table: Table, header: str, settings: DataSettings) -> Targets:
    cells = filled(table, header, "label")
    listed = {fold(str(name)) for name in settings.classes or ()}
    lists = split_tags(set(cells)) | {text: [text] for text in set(cells) if fold(text) in listed}
    unclear = {text for text in lists if "|" not in text and len(lists[text]) > 1}
    unclear = {text for text in unclear if not is_collection(text)}
    if unclear and not listed and any("|" in text for text in lists):
        where = np.array([text in unclear for text in cells])
        remedy = "List the labels in data.classes"
        raise table.error(header, where, "{} may be one label or several", remedy)
    rows = np.repeat(np.arange(len(cells)), [len(lists[text]) for text in cells])
    tags = name_categories([tag for text in cells for tag in lists[text]])
    if not 0 < len(tags.names) <= MAX_CLASSES:
        cause = (
            f"it lists {plural(len(tags.names), 'label')}, and an audit takes 1 to {MAX_CLASSES:,}"
        )
        remedy = "Name a column with cells such as Edema|Mass, or a column for each label"
        raise InputError.at(f"{table.place}, column '{header}'", cause, remedy)
    if settings.classes:
        tags = in_order(tags, settings.classes, "data.classes")
    flags = np.zeros((len(cells), len(tags.names)), dtype=np.float32)
    flags[rows, tags.indices] = 1
    return Targets(flags, tags.names, are_found=not settings.classes)
