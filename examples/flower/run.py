"""From a table to a pass by proof, on Flower with SecAgg+: python examples/flower/run.py FOLDER"""

import sys
from pathlib import Path

from deployment import Deployment

sys.path.append(str(Path(__file__).parents[1] / "consortium"))
from hospitals import SITES, audit_and_merge, fedaudit, planned_rounds, set_up

if __name__ == "__main__":
    out = set_up(__doc__)
    spec, weights, rounds = out / "site.toml", out / "weights.npz", planned_rounds(out)
    print("\nTraining on a SuperLink and three SuperNodes.", flush=True)
    with Deployment(out / "flower", {site: out / site for site in SITES}) as flower:
        log = flower.run({"spec": str(spec), "weights": str(weights), "num-server-rounds": rounds})
    if not weights.exists():
        raise SystemExit(f"The run did not finish:\n{log}")
    for site in SITES:  # The run sent no site the final model.
        fedaudit(out / site, "finish", "recordings", weights)
    audit_and_merge(out, "recordings")
