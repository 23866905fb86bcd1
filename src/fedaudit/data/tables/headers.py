"""Recognising columns by their names: people's ids, row numbers, splits and survival times."""

import re
from collections.abc import Collection, Iterable
from decimal import Decimal

import numpy as np

from fedaudit.data.naming import GAPS, TRUTH, fold, id_key
from fedaudit.data.sources.catalogue import PARTS
from fedaudit.data.tables.numbers import readings
from fedaudit.data.tables.table import Table, header_key, stated_name

# The likeliest first.
_PERSON_WORDS = (
    *("patient", "subject", "person", "participant", "customer", "user", "mrn", "pid"),
    *("patid", "patno", "ptid", "subj", "usubjid", "nhsno", "nhsnumber", "medicalrecord"),
    *("ptno", "eid", "patientsid"),
)
GROUP_WORDS = (
    *(*_PERSON_WORDS, "patientunitstayid", "individual", "case", "account"),
    *("scan", "study", "lesion", "group"),
)
_ID_WORDS = (
    *("id", "uid", "uuid", "no", "nr", "number", "code", "key", "name"),
    *("nbr", "num", "#", "identifier", "ref", "pseudonym"),
)
_PEOPLE = "patient|subject|participant|donor|beneficiary"
_PATIENT = r"pa[ctz][ij]?[eë]nt(e|en|a)?|proband(en)?|hasta|potilas|пациента?|患者|病人|환자"
_ITS_ID = "id|no|nr|n[º°]?|num(mer|ber|[eé]ro)?|c[oó]d(e|igo|ice)?|номер|番号|编号|号|번호"
_PERSONS_ID = re.compile(
    rf"({'|'.join(_PERSON_WORDS)})(id)?|.*({_PEOPLE})u{{0,2}}id(hash(ed)?)?|id({_PEOPLE}|person)"
    rf"|({_PATIENT})({_ITS_ID})?|({_ITS_ID})(de|del|do|du)?({_PATIENT})|personnummer"
)
_ANY_ID = re.compile(
    rf"({'|'.join(GROUP_WORDS)})s?({'|'.join(_ID_WORDS)})?|.+(nummer|番号|编号|번호)"
    "|ipp|nip|nhc|ssn|bsn|cpr|cpf|dni|pesel|(chi|hospital|chart)(no|number)"
)
_ID_PREFIX = re.compile("anon(ymous|ymi[sz]ed)?|pseudo(nymi[sz]ed)?|unique|hashed")
ID_ENDINGS = ("id", "uid", "uuid", "mrn")
FEW_VALUES = 20
# With fewer values, a column such as `patient` tells patients from controls.
LEAST_PEOPLE = 4
_CODE_SYSTEM = re.compile(r"(icd|cpt|hcpcs|drg|opcs|snomed|sct|loinc|rxnorm|rxcui|atc|ndc)\d*(cm)?")
_CODED_THINGS = frozenset(
    {"concept", "type", "disposition", "source", "status", "category", "class", "item", "race"}
    | {"diagnosis", "diag", "dx", "condition", "procedure", "drug", "medication", "specialty"}
)
_THINGS = _CODED_THINGS | {
    *("site", "centre", "center", "clinic", "facility", "ward", "unit", "department", "room"),
    *("bed", "provider", "doctor", "physician", "surgeon", "nurse", "device", "batch", "product"),
    *("zip", "zipcode", "postcode", "postal", "city", "county", "region", "country", "gene"),
    *("town", "village", "district", "municipality", "occupation", "variant"),
    *("date", "time", "timestamp", "day", "week"),
}
_BIRTHDAY = re.compile(
    "(patient)?(dob|birth(date|day)(time)?|dateofbirth)|geb(urts|oorte)datum"
    "|(date|data|fecha)(de|di)?(naissance|nascita|nascimento|nacimiento)"
)
_DIAGNOSIS = re.compile(r"(diag|diagnosis|dx)\d+")
_SPLIT_WORDS = ("split", "set", "subset", "partition", "fold", "dataset")

# What pandas and readr call a column with no name, and what other programs may.
_UNNAMED = re.compile(r"unnamed\W+[\d.]+|\.\.\.\d+|level_\d+|index(\W\d+)?", re.IGNORECASE)
_MAYBE_ROW_NUMBER = re.compile(r"X(\.\d+)?|[XV]1|(?i:rn|row\W?names?|obs|s?\W?no\.?|nr\.?|#)")
# These are row numbers only if they count without a break.
_COUNTER = re.compile(r"idx|_n|s/n|seq|column1|(row|sr|sl|serial)[\W_]*(no|nr|num)?\.?", re.I)
_LONG_NUMBER = re.compile(r"[0-9]{12,40}(\.0)?|[0-9](\.[0-9]+)?e\+[1-3][0-9]")
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?E\+\d\d")

_FOLLOW_UP_WORDS = {"futime", "survival", "surv", "followup", "follow", "tte"}
_TIME_WORDS = _FOLLOW_UP_WORDS | {"time", "duration", "days", "week", "weeks", "months", "years"}
_ENDPOINTS = {"os", "pfs", "dfs", "rfs", "dss", "pfi", "dfi"}
_MOST_TIMES_TRIED = 5
_EVENT_WORDS = {"event", "death", "died", "dead", "deceased", "censored", "censor", "cens"}
_EVENT_WORDS |= {"fustat", "fstat", "relapse", "recurrence", "vital"}
_STATUS = re.compile(f"({'|'.join(sorted(_ENDPOINTS))}|survival)?status")


def header_words(header: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", stated_name(header))
    return re.findall(r"[^\W_]+", spaced.casefold())


def names_codes(header: str) -> bool:
    """Tell whether a header such as `icd10` or `drug_concept_id` says that its cells are codes."""
    words = header_words(header)
    last, before = ["", "", *words][:-3:-1]
    return bool(
        last == "code"
        or (last == "id" and before in _CODED_THINGS)
        or _CODE_SYSTEM.fullmatch(before if last == "id" or last.isdigit() else last)
        or _DIAGNOSIS.fullmatch("".join(words))
    )


def named_like(table: Table, words: tuple[str, ...]) -> list[str]:
    """Return the headers such as `patient` and `Patient ID`, in the order of the words."""
    endings = (*_ID_WORDS, "")
    rank = {word + ending: None for word in words for ending in endings}
    found: dict[str, list[str]] = {name: [] for name in rank}
    for key, header in reversed(table.keys.items()):
        name = (header_key(stated_name(header)) if key.endswith(")") else key).replace(".", "")
        if name in found:
            found[name].insert(0, header)
        elif (prefix := _ID_PREFIX.match(name)) and name[prefix.end() :] in found:
            found[name[prefix.end() :]].append(header)
    return [header for headers in found.values() for header in headers]


def distinct(table: Table, header: str) -> set[str]:
    return set(table.coded(header).names)


def names_person(name: str) -> bool:
    """Tell whether a name such as `patient` or `study_subject_id` is that of a person's id."""
    return bool(_PERSONS_ID.fullmatch("".join(header_words(name))))


def names_any_id(name: str) -> bool:
    """Tell whether a name such as `owner_id` or `IPP` may be that of a person's id."""
    words = header_words(name)
    is_marked = any(word.removesuffix("s") in ID_ENDINGS for word in (*words[:1], *words[-1:]))
    return is_marked or names_person(name) or bool(_ANY_ID.fullmatch("".join(words)))


def names_birth(name: str) -> bool:
    """Tell whether a name is that of the day of birth, which stands in where ids were removed."""
    return bool(_BIRTHDAY.fullmatch("".join(header_words(name))))


def names_a_thing(name: str) -> bool:
    """Tell whether a name such as `ward_id` or `icd10` says that its values are no people."""
    return any(
        word in _THINGS or _CODE_SYSTEM.fullmatch(word) or _DIAGNOSIS.fullmatch(word)
        for word in header_words(name)
    )


def person_headers(table: Table) -> list[str]:
    """Return the columns that are plainly a person's id, even in a study of a few people."""
    named = (*named_like(table, _PERSON_WORDS), *filter(names_person, table.headers))
    return [
        header
        for header in dict.fromkeys(named)
        if len(ids := distinct(table, header)) >= LEAST_PEOPLE or rounded_ids(ids)
    ]


def likely_group(table: Table, taken: Collection[str]) -> str | None:
    """Return a column that is named like a person, and has many values of which some recur."""
    people = person_headers(table)
    for header in (*people, *named_like(table, GROUP_WORDS)):
        count = len(set(map(id_key, distinct(table, header))))
        is_many = header in people or count >= min(10, len(table) / 5)
        if header not in taken and is_many and count < len(table):
            return header
    return None


def rounded_ids(ids: Iterable[str]) -> set[str]:
    """Return the ids that have lost digits. A spreadsheet keeps 15, and saves 6 as text."""
    ids = set(ids)
    long = {text: Decimal(text) for text in ids if _LONG_NUMBER.fullmatch(text)}
    is_cut = len(long) * 2 > len(ids) and all(
        len(number.normalize().as_tuple().digits) <= (15 if number >= 10**15 else 6)
        for number in long.values()
    )
    return set(long) if is_cut else {text for text in ids if _SCIENTIFIC.fullmatch(text)}


def id_headers(table: Table) -> list[str]:
    """Return the row numbers, and the columns that are named like an id and have many values."""
    people = person_headers(table)
    named = {*people, *named_like(table, (*GROUP_WORDS, "record", "row", "sample"))}

    def is_id(header: str) -> bool:
        if header not in named and (header_words(header) or ["id"])[-1] not in ID_ENDINGS:
            return False
        if header not in named and names_codes(header):
            return False
        ids = distinct(table, header)
        is_many = len(ids) >= min(FEW_VALUES + 1, len(table)) or header in people
        return is_many and not _has_fractions(ids)

    return [header for header in table.headers if is_row_number(table, header) or is_id(header)]


def is_row_number(table: Table, header: str) -> bool:
    """Tell whether a column is the index that pandas or R saves, even of joined frames."""
    if header.startswith("__index_level_"):
        return True
    if _COUNTER.fullmatch(header) and all(map(str.isdecimal, cells := table[header].tolist())):
        return len(cells) > 1 and bool((np.diff(list(map(int, cells))) == 1).all())
    is_unnamed = bool(_UNNAMED.fullmatch(stated_name(header)))
    if not is_unnamed and not _MAYBE_ROW_NUMBER.fullmatch(header):
        return False
    values = distinct(table, header)
    if not all(re.fullmatch(r"[0-9]{1,15}", text) for text in values):
        return is_unnamed and len(values) == len(table) and not _has_fractions(values)
    steps = np.diff(table[header].astype(np.int64))
    is_counting = (steps == 1).sum() * 2 > len(steps)
    if header.startswith("Unnamed: 0"):
        return bool(is_counting or len(values) >= min(FEW_VALUES + 1, len(table)))
    # R's X is also the name of a coordinate, and its X1 and V1 of the first of many features.
    is_named_by_r = header.split(".")[0] == "X" and not table.find("Y")
    is_unique = len(values) == len(table) and (is_unnamed or is_named_by_r or (steps > 0).all())
    return bool(is_counting or is_unique)


def split_header(table: Table) -> str | None:
    for header in named_like(table, _SPLIT_WORDS):
        if all(fold(text) in PARTS for text in distinct(table, header)):
            return header
    return None


def survival_headers(table: Table) -> tuple[str, str] | None:
    """Return a column of times, and one that says whether the event was seen at that time."""
    words = {header: set(header_words(header)) for header in table.headers}
    times = [h for h in table.headers if words[h] & _TIME_WORDS and _holds_times(table, h)]
    times.sort(key=lambda header: not words[header] & _FOLLOW_UP_WORDS)
    for time in times[:_MOST_TIMES_TRIED]:
        for header, own in words.items():
            is_event = (
                own & _EVENT_WORDS
                or _STATUS.fullmatch("".join(header_words(header)))
                or (own == words[time] - _TIME_WORDS and own <= _ENDPOINTS)  # OS beside OS.time
                or (own <= {"outcome", "label", "y"} and words[time] & _FOLLOW_UP_WORDS)
            )
            if own and is_event and _holds_events(table, header):
                return time, header
    return None


def _present(table: Table, header: str) -> set[str]:
    return {fold(text) for text in distinct(table, header)} - GAPS


def _holds_times(table: Table, header: str) -> bool:
    values = _present(table, header)
    return len(values) > LEAST_PEOPLE and all(map(readings, values))


def _holds_events(table: Table, header: str) -> bool:
    """Tell whether a column has two outcomes, or three where another event competes."""
    values = _present(table, header)
    return len(values) > 1 and (len(values) == 2 or values <= {*TRUTH, "2"})


def _has_fractions(texts: Iterable[str]) -> bool:
    return any(re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*", text) for text in texts)
