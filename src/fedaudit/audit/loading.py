"""Reading a TOML file, or its tables as a mapping, into a checked `Spec`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedaudit.audit.questions import policy_faults
from fedaudit.audit.spec import Spec, spec_model
from fedaudit.audit.spec_document import SpecSource as SpecSource
from fedaudit.audit.spec_document import read_document
from fedaudit.audit.sweep import arm_specs
from fedaudit.support.documents import validated
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.paths import paths_in


def load_spec(source: SpecSource) -> Spec:
    """Read and check a spec, without touching its data.

    Args:
        source: The path of a TOML file, to which its own paths are relative; or the same tables
            as a mapping, whose paths are relative to the working directory. In a mapping, data
            frames, arrays, datasets, modules and functions may stand in place of files.

    Returns:
        The spec with its defaults filled in, which `run` and `recommend` take.

    Raises:
        InputError: With every fault that was found.
    """
    document, base = read_document(source)
    file = None if isinstance(source, Mapping) else Path(source)
    return _checked(document, base).relative_to(base, file)


def files_of(source: Spec | SpecSource) -> list[Path]:
    """Return a spec's own file and the paths that it names, which no output may replace."""
    if isinstance(source, Spec):
        named = paths_in(source.model_dump(mode="json"), source.base)
        return [source.file, *named] if source.file else named
    if isinstance(source, Mapping):
        return paths_in(*read_document(source))
    if Path(source).is_fifo():  # It can be read only once.
        return []
    return [Path(source), *paths_in(*read_document(source))]


def load_spec_asking(source: SpecSource, question: str) -> Spec:
    """Load a spec as `load_spec` does, with this question asked even if its table is missing."""
    document, base = read_document(source)
    return _checked({question: {}} | document, base)


def _checked(document: dict[str, Any], base: Path) -> Spec:
    faults: list[Fault] = []
    with collect_into(faults):
        spec = validated(spec_model(Spec), document).relative_to(base)
        raise_faults(policy_faults(spec, arm_specs(spec)))
        return spec
    if "defenses" in document:
        with collect_into(faults):
            own = {"data": {"source": "digits"}} | _only(document, "defenses", "sweep")
            arm_specs(validated(spec_model(Spec), own).relative_to(base))
    raise InputError(*dict.fromkeys(faults))


def sound_part(source: SpecSource) -> Spec | None:
    """Return the data and model of a faulty spec, if their tables are sound, to check them too."""
    with suppress(InputError):
        document, base = read_document(source)
        for tables in (("task", "data", "model"), ("task", "data")):
            with suppress(InputError):
                return validated(spec_model(Spec), _only(document, *tables)).relative_to(base)
    return None


def _only(document: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: document[name] for name in names if name in document}
