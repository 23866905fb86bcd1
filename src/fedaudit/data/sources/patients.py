"""Whose each image is, where no column says so: from its path, or from DICOM's PatientID."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence

from fedaudit.data.images import medical
from fedaudit.data.images.files import decoding, first_faults
from fedaudit.data.naming import Named, number_ids
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.tree import Tree
from fedaudit.data.tables.clusters import DATE
from fedaudit.data.tables.headers import LEAST_PEOPLE
from fedaudit.data.tables.people import parted_message, people_recur
from fedaudit.data.tables.table import header_key
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults

PATIENT_ID = "PatientID"
"""As `data.group`, it takes each DICOM file's group from its header."""

_PERSON = re.compile(
    r"(?<![a-z])((?:patient|subject|participant|person|case|subj|sub|pat|pid|pt|p)[-_ ]?)(\d+)",
    re.IGNORECASE,
)
_PLAIN_WORDS = re.compile("patient|sub|participant|person|TCGA", re.IGNORECASE)
_BIDS = r"sub-[A-Za-z0-9]+"
_TCGA = r"TCGA-\w\w-\w{4}"
_FOLDER = r"^(.+)/"
_NUMBERED_VIEW = r"(\d{3,})[-_]\d+\.\w+$"
"""As in ChestX-ray14's 00000013_005.png, the sixth image of patient 13."""
_NUMBERED_CLASS = re.compile(r"(?:^|/)(\d+)/[^/]*[-_]\1\.\w+$")
"""As in 5/00013_5.png, where the last number only repeats the folder's class."""
_BEFORE_A_DATE = re.compile(r"[_ ]|-(?=\d{8}$)")
"""Not every hyphen, since the end of the id TRIAL-01-02-13 would pass for a date."""
_LEAST_UNNAMED_PEOPLE = 20
_LEAST_FOLDERS = 10
_MOST_IMAGES_EACH = 1000
_MOST_PARTS = 6
_FILES_SAMPLED = 200


def asks_for_patient_id(settings: DataSettings) -> bool:
    return header_key(settings.group or "") == header_key(PATIENT_ID)


def groups_of_files(
    tree: Tree, names: Sequence[str], settings: DataSettings, notes: list[str]
) -> Named | None:
    """Return the groups by `data.group_pattern` or `data.group = "PatientID"`, if either is set."""
    if settings.group_pattern:
        ids = [_matched(settings.group_pattern, name) for name in names]
        cause = "data.group_pattern finds nobody in its path"
        remedy = "Give a pattern that matches every image's path within the source"
    elif asks_for_patient_id(settings):
        ids = _patient_ids(tree, names)
        cause = "it is no DICOM file with a PatientID"
        remedy = (
            "List the files and their patients in a manifest, and name that column in data.group"
        )
    else:
        return None
    lacking = [name for name, found in zip(names, ids, strict=True) if not found]
    raise_faults(first_faults([Fault(tree.place(n), cause, remedy) for n in lacking], tree.path))
    return number_ids(ids, notes)


def likely_pattern(names: Sequence[str]) -> str | None:
    """Return a `group_pattern` that finds several people, of whom some recur in the paths."""
    names = list(dict.fromkeys(names))
    sample = names[:: max(1, len(names) // _FILES_SAMPLED)]
    found = [match for name in sample for match in _PERSON.finditer(name)]
    spellings = Counter(re.sub(r"[-_ ]", "", match[1]).lower() for match in found)
    patterns = []
    for word, _ in spellings.most_common(3):
        own = [match for match in found if match[1].lower().rstrip("-_ ") == word]
        prefix = own[0][1] if len({match[1] for match in own}) == 1 else f"(?i){word}[-_ ]?"
        # MIMIC-CXR shelves patient p10000032 in the folder p10.
        digits = max(len(match[2]) for match in own)
        patterns += [rf"{prefix}\d+", rf"{prefix}\d{{{digits}}}"]
        patterns.append(rf"(?i)(?<![a-z]){word}[-_ ]?\d+")  # As in crop224/p01.
    counts = {pattern: _people(pattern, names) for pattern in (*patterns, _BIDS, _TCGA)}
    if fitting := [pattern for pattern in counts if counts[pattern] >= LEAST_PEOPLE]:
        # In patient3/p17.png, p numbers the patches.
        return max(fitting, key=lambda own: (bool(_PLAIN_WORDS.search(own)), counts[own]))
    folders = len({posixpath.dirname(name) for name in names})
    is_many = _people(_NUMBERED_VIEW, names) >= max(_LEAST_UNNAMED_PEOPLE, 2 * folders)
    are_days = all(DATE.fullmatch(_matched(_NUMBERED_VIEW, name)) for name in sample)
    are_classes = all(map(_NUMBERED_CLASS.search, sample))
    return _NUMBERED_VIEW if is_many and not are_days and not are_classes else None


def folder_pattern(names: Sequence[str], labels: int) -> str | None:
    """Return a `group_pattern` for each folder, if there are too many to be the `labels`."""
    is_many = _people(_FOLDER, names) >= max(_LEAST_UNNAMED_PEOPLE, 2 * labels)
    return _FOLDER if is_many else None


def has_patient_ids(tree: Tree, names: Sequence[str]) -> bool:
    """Tell whether all are DICOM files, of several patients of whom some have more than one."""
    ids = _readable_ids(tree, names)
    return all(ids) and people_recur(ids)


def ungrouped_patients(tree: Tree, names: Sequence[str], kinds: int) -> str:
    """Return a message if headers or paths seem to name a person twice.

    The paths may also name the `kinds` of image: each class at each site, in each split.
    """
    if people_recur(_readable_ids(tree, names)):
        return parted_message("DICOM files share their PatientID", "group", f'"{PATIENT_ID}"')
    if pattern := likely_pattern(names) or _shared_part(list(dict.fromkeys(names)), kinds):
        return parted_message("Images share a name in their paths", "group_pattern", f"'{pattern}'")
    return ""


def _shared_part(names: Sequence[str], kinds: int) -> str | None:
    """Return a pattern for the first folder, or start of a name, that forms many clusters."""
    depths = range(min(max(name.count("/") for name in names), _MOST_PARTS))
    folders = [rf"^(?:[^/]+/){{{depth}}}([^/]+)/" for depth in depths]
    further = ["", *(rf"(?:[-_ ]+[^\W_]+){{0,{count}}}" for count in range(1, _MOST_PARTS))]
    starts = [rf"(?:^|/)([^\W_]+{words})[^/]*$" for words in further]
    for pattern in (*folders, *starts):
        matches = filter(None, map(re.compile(pattern).search, names))
        # With its folders, since each class may number its files from 1.
        sizes = Counter(
            match.string[: match.end(1)]
            for match in matches
            if not DATE.fullmatch(_BEFORE_A_DATE.split(match[1])[-1])
        )
        least = _LEAST_FOLDERS if pattern in folders else _LEAST_UNNAMED_PEOPLE
        is_many = len(sizes) >= max(least, 2 * kinds, sizes.total() / _MOST_IMAGES_EACH)
        if is_many and sum(size > 1 for size in sizes.values()) >= least:
            return pattern
    return None


def _readable_ids(tree: Tree, names: Sequence[str]) -> list[str]:
    """Return each file's PatientID, or none if the first file has none."""
    try:
        return _patient_ids(tree, names) if all(_patient_ids(tree, names[:1])) else []
    except InputError:
        return []  # Loading reports it, with all the other faults.


def _matched(pattern: str, name: str) -> str:
    """Return what the pattern's brackets hold, or all that it matches if it has none."""
    match = re.search(pattern, name)
    return "/".join(filter(None, match.groups() or [match[0]])) if match else ""


def _people(pattern: str, names: Sequence[str]) -> int:
    """Count the people whom a pattern finds, or 0 unless it fits all and somebody recurs."""
    ids = set()
    for name in names:
        if not (found := _matched(pattern, name)):
            return 0
        ids.add(found)
    return len(ids) if len(ids) < len(names) else 0


def _patient_ids(tree: Tree, names: Sequence[str]) -> list[str]:
    faults: list[Fault] = []
    ids = dict.fromkeys(names, "")
    for name in ids:
        with collect_into(faults), decoding(tree.place(name)), tree.open(name) as file:
            if medical.is_dicom(name, file.read(medical.DICOM_MARK_END)):
                file.seek(0)
                ids[name] = medical.dicom_patient(file)
    raise_faults(first_faults(faults, tree.path))
    return [ids[name] for name in names]
