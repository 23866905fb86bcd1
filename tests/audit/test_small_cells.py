"""A simulation's report names no class and no site of a few people, and still judges them."""

import numpy as np
import pandas as pd

import fedaudit


def test_a_class_and_a_site_of_two_patients_stand_in_no_file_of_the_report(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 3)), columns=list("abc"))
    table["outcome"] = np.where(table.a > 0, "ill", "well")
    table["hospital"] = np.resize(["North", "South"], len(table))
    table.loc[:1, "outcome"], table.loc[2:3, "hospital"] = "Zellweger", "Tinyville"
    table["split"] = np.where(table.index < 240, "train", "test")
    spec = {
        "data": {"source": table, "label": "outcome", "site": "hospital", "split": "split"},
        "model": {"hidden": [4]},
        "federation": {"partition": "site", "rounds": 1},
        "membership": {"reference_models": 0},
        "policy": {"max_auc": 0.6},
    }
    report = fedaudit.run(spec, tmp_path, workers=1)
    written = "".join(path.read_text("utf-8") for path in tmp_path.iterdir())
    assert "North" in written
    assert "Zellweger" not in written
    assert "Tinyville" not in written
    assert report.verdict != "pass"
