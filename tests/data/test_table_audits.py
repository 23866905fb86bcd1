"""Whole audits of tables with rare codes."""

import numpy as np
import pandas as pd
import pytest

import fedaudit
from fedaudit.data import load as loading

pytestmark = pytest.mark.slow
ROWS = np.arange(400)
CODES = [f"Q{row:04}" if row % 4 == 0 else f"E{row % 3}" for row in ROWS]


def audit(out=None, task="classification", labels=ROWS // 3 % 2, **keys):
    table = pd.DataFrame({"crp": np.sin(ROWS), "icd": CODES, "label": labels})
    spec = {
        "task": {"name": task},
        "data": {"source": table, **keys},
        "model": {"hidden": [16]},
        "federation": {"clients": 2, "rounds": 2},
        "membership": {"reference_models": 0},
        "policy": {"max_auc": 0.6},
    }
    return fedaudit.run(spec, out, workers=1)


def test_rare_codes_fail_alike_whether_or_not_they_are_stored_as_codes(monkeypatch):
    plain = audit()
    monkeypatch.setattr(loading, "MOST_DENSE_VALUES", 0)
    coded = audit()
    assert plain.provenance.data_fingerprint != coded.provenance.data_fingerprint
    assert (plain.verdict, plain.arms[0].findings) == ("fail", coded.arms[0].findings)


@pytest.mark.parametrize("task", ["classification", "multi-label"])
def test_no_file_of_a_report_holds_one_patients_code_or_label(tmp_path, task):
    labels = np.where(ROWS == 8, "Q0008", np.array(["ill", "well"])[ROWS // 3 % 2])
    listed = {"categories": {"icd": sorted(set(CODES))}, "classes": ["ill", "well", "Q0008"]}
    audit(tmp_path / "report", task, labels, **listed)
    files = list((tmp_path / "report").iterdir())
    assert files
    assert [file.name for file in files if b"Q0008" in file.read_bytes()] == []
