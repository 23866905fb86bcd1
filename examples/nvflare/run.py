"""From a table to a pass by proof, in NVFlare's simulator: python examples/nvflare/run.py FOLDER"""

import sys
from pathlib import Path

from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.client.config import TransferType
from nvflare.recipe import SimEnv

from fedaudit.nvflare import Recorder  # fedaudit

sys.path.append(str(Path(__file__).parents[1] / "consortium"))
from hospitals import SITES, audit_and_merge, fedaudit, planned_rounds, set_up

if __name__ == "__main__":
    out = set_up(__doc__)
    spec = {"spec": str(out / "site.toml")}
    recipe = FedAvgRecipe(
        name="hospitals",
        model={"class_path": "fedaudit.prepare_model", "args": spec},  # fedaudit
        min_clients=len(SITES),
        num_rounds=planned_rounds(out),
        train_script=str(Path(__file__).with_name("client.py")),
        train_args=str(out),
        params_transfer_type=TransferType.DIFF,
    )
    Recorder(out / "recording").add_to(recipe)  # fedaudit
    recipe.execute(SimEnv(clients=list(SITES), workspace_root=str(out / "nvflare")))
    for site in SITES:
        fedaudit(out, "share", "recording", "--site", site, "--out", f"{site}/share")
    audit_and_merge(out, "share")
