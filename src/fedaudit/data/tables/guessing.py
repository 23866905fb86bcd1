"""Guessing from names and values what a table's columns are for, and which task they pose."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from fedaudit.data.naming import TRUTH, category_keys, fold, name_categories
from fedaudit.data.settings import DataSettings
from fedaudit.data.tables.clusters import likely_person
from fedaudit.data.tables.columns import CATEGORIES, ColumnReader, UnusableColumnError
from fedaudit.data.tables.headers import (
    FEW_VALUES,
    distinct,
    header_words,
    id_headers,
    is_row_number,
    likely_group,
    named_like,
    names_a_thing,
    names_codes,
    person_headers,
    split_header,
    survival_headers,
)
from fedaudit.data.tables.label_gaps import SKIP, is_blank, is_uncertain
from fedaudit.data.tables.labels import (
    FLAGS,
    OUTCOME_MEASURES,
    is_flag,
    is_measurement,
    is_tag_list,
)
from fedaudit.data.tables.numbers import readings
from fedaudit.data.tables.roles import sites_of_files
from fedaudit.data.tables.table import Table
from fedaudit.support.errors import InputError

SITE_WORDS = (
    *("site", "hospital", "centre", "center", "clinic", "institution", "institute", "facility"),
    *("bank", "branch", "silo", "client", "node", "redcapdataaccessgroup", "dataaccessgroup"),
    *("caresite", "organisation", "organization", "practice", "trust"),
)
_CLEAR_LABEL_WORDS = ("label", "labels", "target", "class", "diagnosis", "outcome", "dx")
_LABEL_WORDS = (*_CLEAR_LABEL_WORDS, "y", "category", "finding", "findings", "tags", "result")
_OUTCOME_WORDS = frozenset(
    {"readmitted", "readmission", "readmit", "mortality", "died", "death", "deceased", "expired"}
    | {"survived", "relapse", "recurrence", "fraud", "churn", "churned", "defaulted"}
)
_NUMBERED_LABEL = re.compile(r"(label|class|target|outcome|finding|y)s?[\W_]*\d+")
_NAMED_LABEL = re.compile(r"(label|target|finding)s?[\W_].+")
_TEXT_WORDS = {"text", "note", "notes", "report", "narrative", "sentence", "document", "body"}
_MOST_SITES = 200
_LEAST_FINDINGS = 3
_LEAST_WORDS_OF_PROSE = 5
_SAMPLE_ROWS = 200
_FEW_WORDS = 0.25

Choices = Mapping[str, str | list[str]]
"""What the user gave to `init`, by key of `[data]` or `task`. A role of "" means there is none."""


@dataclass(frozen=True)
class Guess:
    """A value for a key of `[data]`, or for `task`, and the reason for it."""

    key: str
    value: str | list[str]
    reason: str


def guess_columns(table: Table, file_header: str | None, named: Choices) -> list[Guess]:
    """Guess the task and the roles beyond those `named`. A manifest has a `file_header`."""
    roles = _Roles(table, named, file_header)
    ids = id_headers(table)
    _guess_label_by_name(roles)
    roles.take("site", named_like(table, SITE_WORDS), roles.is_site, "by its name")
    if table.origin and sites_of_files(table) and not roles.has("site"):
        roles.assign("site", [table.origin], "each file is a site")
    _guess_group(roles)
    mentions = [h for word in _CLEAR_LABEL_WORDS for h in table.headers if word in roles.words[h]]
    roles.take("label", mentions, roles.is_label, "by a word in its name")
    # A ward taken for the group would switch off the checks for people who recur.
    people = [h for h in ids if not is_row_number(table, h) and not names_a_thing(h)]
    roles.take("group", people, roles.recurs, "as an id whose values recur")
    roles.take("id", ids, lambda h: roles.count(h) == len(table), "as an id that never recurs")
    if file_header is None:
        _guess_text(roles, ids)
    _guess_label_by_values(roles, is_manifest=file_header is not None)
    guesses = roles.guesses if "task" in named else [*roles.guesses, _guess_task(roles)]
    if file_header is None and not roles.columns.get("text"):
        guesses += _feature_guesses(roles, ids)
    labels = roles.columns.get("label", [])
    # Public sets of images leave labels blank by design. In a table, a blank one may be a slip.
    return guesses + (_gap_guesses(table, labels) if file_header or len(labels) > 1 else [])


class _Roles:
    """The columns that have been given a role so far."""

    def __init__(self, table: Table, named: Choices, file_header: str | None) -> None:
        self.table, self.named = table, named
        self.words = {header: header_words(header) for header in table.headers}
        self.guesses: list[Guess] = []
        self.columns = {
            key: list(filter(None, map(table.find, [names] if isinstance(names, str) else names)))
            for key, names in named.items()
            if key in ("label", "group", "site", "text")
        }
        self.taken = set(filter(None, (file_header, split_header(table), table.origin)))
        self.taken.update(*self.columns.values())

    def has(self, key: str) -> bool:
        return key in self.columns

    def free(self, headers: Iterable[str] | None = None) -> list[str]:
        return [
            h for h in (self.table.headers if headers is None else headers) if h not in self.taken
        ]

    def assign(self, key: str, headers: list[str], reason: str) -> None:
        self.guesses.append(Guess(key, headers[0] if len(headers) == 1 else headers, reason))
        self.columns[key] = headers
        self.taken.update(headers)

    def take(self, key: str, headers: list[str], fits: Callable[[str], bool], reason: str) -> None:
        """Give the role to the first of these columns that is free and fits, unless it is given."""
        if not self.has(key) and (header := next(filter(fits, self.free(headers)), None)):
            self.assign(key, [header], reason)

    def count(self, header: str) -> int:
        return len(set(category_keys(distinct(self.table, header)).values()))

    def is_label(self, header: str) -> bool:
        if 2 <= self.count(header) <= max(FEW_VALUES, len(self.table) / 4):
            return True
        return is_measurement(self.table, header) or is_tag_list(self.table, header)

    def is_site(self, header: str) -> bool:
        return 2 <= self.count(header) <= min(_MOST_SITES, len(self.table) / 4)

    def recurs(self, header: str) -> bool:
        return FEW_VALUES < self.count(header) < len(self.table)


def _guess_group(roles: _Roles) -> None:
    if roles.has("group"):
        return
    table, named = roles.table, likely_group(roles.table, roles.taken)
    group = named or likely_person(table, roles.taken)
    if group and group not in person_headers(table):
        # It may name stays or scans, of which a person has several.
        group = likely_person(table, roles.taken, table.coded(group).indices) or group
    if group:
        how = "by its name, and since its values recur"
        roles.assign(
            "group", [group], how if group == named else "as its values recur like an id's"
        )


def _guess_label_by_name(roles: _Roles) -> None:
    table = roles.table
    if roles.named.get("task") == "language-model":
        roles.columns.setdefault("label", [])
    roles.take("label", named_like(table, _LABEL_WORDS), roles.is_label, "by its name")
    families = defaultdict(list)
    for header in roles.free():
        if match := _NUMBERED_LABEL.fullmatch(fold(header)) or _NAMED_LABEL.fullmatch(fold(header)):
            families[match[1]].append(header)
    for family in families.values():
        is_alike = (all(fits(table, h) for h in family) for fits in (is_flag, is_measurement))
        if len(family) > 1 and not roles.has("label") and any(is_alike):
            roles.assign("label", family, "by their names")


def _guess_label_by_values(roles: _Roles, *, is_manifest: bool) -> None:
    table = roles.table
    if roles.has("label"):
        return
    if pair := survival_headers(table):
        roles.take("label", [pair[1]], lambda _: True, "as the event beside a time")
    elif is_manifest:
        roles.take("label", roles.free(), lambda h: is_tag_list(table, h), "as lists of labels")
        flags = [h for h in roles.free() if is_flag(table, h) and distinct(table, h) != {""}]
        if len(flags) >= _LEAST_FINDINGS and not roles.has("label"):
            roles.assign("label", flags, "as the columns of yes and no")
    outcomes = [h for h in roles.free()[::-1] if _OUTCOME_WORDS.intersection(roles.words[h])]
    roles.take("label", outcomes, lambda h: 2 <= roles.count(h) <= 3, "as an outcome, by its name")
    last = [h for h in roles.free()[-1:] if OUTCOME_MEASURES.intersection(roles.words[h])]
    roles.take("label", last, lambda h: is_measurement(table, h), "as the last column, an outcome")

    def has_few_codes(header: str) -> bool:
        if not 2 <= roles.count(header) <= FEW_VALUES:
            return False
        values = (value for text in distinct(table, header) for value in readings(text).values())
        return all(value.is_integer() for value in values)

    roles.take("label", roles.free()[::-1], has_few_codes, "as the last column with few values")


def _guess_text(roles: _Roles, ids: list[str]) -> None:
    """Take prose for the input where the task says so, or where little else could be."""
    table = roles.table
    prose = [header for header in roles.free() if _is_prose(table, header)]
    others = set(roles.free()).difference(prose, ids)
    if len(others) <= (not roles.has("label")) or roles.named.get("task") == "language-model":
        prose.sort(key=lambda header: not _TEXT_WORDS.intersection(roles.words[header]))
        roles.take("text", prose, lambda _: True, "as prose, with no other column to learn from")


def _is_prose(table: Table, header: str) -> bool:
    sample = table[header][:_SAMPLE_ROWS].tolist()
    words = " ".join(sample).count(" ") + 1
    return words >= _LEAST_WORDS_OF_PROSE * len(sample) and len(set(sample)) * 2 > len(sample)


def _guess_task(roles: _Roles) -> Guess:
    name, reason = _task_of_labels(roles)
    if pair := survival_headers(roles.table):
        reason += f", although '{pair[0]}' and '{pair[1]}' look like survival data"
    return Guess("task", name, reason)


def _task_of_labels(roles: _Roles) -> tuple[str, str]:
    table, labels = roles.table, roles.columns.get("label", [])
    is_text = bool(roles.columns.get("text"))
    if is_text and not labels:
        return "language-model", "there is text and no label"
    if len(labels) > 1 and all(is_flag(table, header) for header in labels):
        return "multi-label", "each label is a yes or a no"
    if len(labels) > 1 or any(is_measurement(table, header) for header in labels):
        return "regression", "the label is a measurement"
    if any(is_tag_list(table, header) for header in labels):
        return "multi-label", "a cell of the label lists several"
    return "classification", f"each {'text' if is_text else 'record'} has one class"


def _gap_guesses(table: Table, headers: list[str]) -> list[Guess]:
    if not headers:
        return []
    cells = table.cells[:, [table.headers.index(header) for header in headers]]
    blank, are_flags = is_blank(cells), all(is_flag(table, header) for header in headers)
    has_no = any(text == "0.0" or FLAGS.get(fold(text)) is False for text in set(cells.flat))
    guesses = []
    if has_doubts := are_flags and is_uncertain(cells).any():
        meaning, reason = ("unknown", "-1 beside 0 and 1") if has_no else ("no", "-1 and no 0")
        if has_no or len(headers) > 1:
            guesses.append(Guess("uncertain_labels", meaning, f"the labels have {reason}"))
    if not blank.any():
        return guesses
    if are_flags and (has_doubts == has_no):
        # CheXpert leaves blank what a report does not mention, and so do sheets of ticks.
        guesses.append(Guess("blank_labels", "0", "a finding that is not noted counts as absent"))
    elif len(headers) == 1 or not are_flags:
        guesses.append(Guess("blank_labels", SKIP, "some rows have no label"))
    return guesses


def _copies(table: Table, original: str, headers: list[str]) -> list[str]:
    """Return the columns that say the same as another in other words."""
    column = table.coded(original)
    values = name_categories(column.names).indices[column.indices]
    count = int(values.max()) + 1
    return [
        header
        for header in headers
        if count * 2 <= len(table)  # Any two columns that never recur would match.
        and len(set(table[header][:_SAMPLE_ROWS].tolist())) <= count
        and len((other := table.coded(header)).names) == count
        and len(np.unique(values * count + other.indices)) == count
    ]


def _feature_guesses(roles: _Roles, ids: list[str]) -> list[Guess]:
    table, labels = roles.table, roles.columns.get("label", [])
    given = {key: roles.named[key] for key in ("missing", "date_order") if roles.named.get(key)}
    reader = ColumnReader(table, DataSettings.model_validate({"source": table.place, **given}))
    unfit = set(ids)
    for original in (*(labels if len(labels) == 1 else ()), *roles.columns.get("site", ())):
        unfit.update(_copies(table, original, roles.free()))
    # Neither the time of an event nor whether it came is known when the other is predicted.
    if (pair := survival_headers(table)) and set(pair) & set(labels):
        unfit.update(pair)
    ignored, categorical, causes = list[str](), list[str](), list[str]()
    for header in roles.free():
        if header in unfit:
            ignored.append(header)
            continue
        try:
            categorical += [header] if _needs_declaring(roles, reader, header) else []
        except UnusableColumnError as error:
            ignored.append(header)
            causes += [str(error)] if reader.notation(header).kind == "date" else []
    reasons = "as ids, free text, unclear dates, or what gives the label or the site away"
    guesses = [
        Guess("ignore", ignored, ". ".join([reasons, *causes]).rstrip(".")),
        Guess("categorical", categorical, "as codes, or for a rare word"),
    ]
    return [guess for guess in guesses if guess.value]


def _needs_declaring(roles: _Roles, reader: ColumnReader, header: str) -> bool:
    """Tell whether a column holds categories that some of its rows alone would not show it to."""
    table = roles.table
    try:
        cells = reader.checked(header)
    except UnusableColumnError:
        raise
    except InputError:
        # Among many values, a stray word is a mistake, which loading reports with its row.
        return roles.count(header) <= min(FEW_VALUES, len(table) / 4)
    if cells.notation == CATEGORIES:
        column = table.coded(header)
        is_truth = np.array([fold(text) in TRUTH for text in column.names])[column.indices]
        return bool((reader.numbers.read(header)[1] & ~is_truth).mean() < _FEW_WORDS)
    is_id = roles.words[header][-1:] == ["id"] and roles.count(header) <= FEW_VALUES
    return cells.is_plain and (is_id or names_codes(header)) and roles.count(header) > 2
