"""How much of a leak a site finds with references of its own, against an attacker with all data.

python -m benchmarks.site_references DATA [--clients N ...]
"""

import argparse
import tempfile
from pathlib import Path

import fedaudit
from fedaudit.audit.spec import spec_model
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Runner
from fedaudit.site.audit import audit_site
from fedaudit.site.opening import open_site
from fedaudit.site.recorded_simulation import record_spec
from fedaudit.site.spec import SiteSpec

SITES_AUDITED = 3
ROW = "{:<9}{:<13}{:>12}{:>16}{:>10}{:>16}"


def tables(source: Path, clients: int) -> dict[str, object]:
    return {
        "data": {"source": str(source.absolute()), "limit": 5000},
        "model": {"hidden": [64]},
        "federation": {"clients": clients, "rounds": 15, "local_epochs": 5},
        "membership": {"reference_models": 8},
    }


def compare(source: Path, clients: int, folder: Path) -> None:
    """The best attack's mean AUC over some sites. The last column compares excesses over 0.5."""
    document, cache = tables(source, clients), Cache(folder / "cache")
    spec = spec_model(SiteSpec).model_validate(document)
    simulated = fedaudit.run(document, cache=folder / "cache").arms[0].findings
    recording = record_spec(spec, folder / f"{clients} clients", cache.data_folder)
    names = recording.manifest.sites[:SITES_AUDITED]
    with Runner(cache, None, "cpu") as runner:
        sites = [open_site(recording, spec, cache.data_folder, name) for name in names]
        audits = [audit_site(site, spec, runner).result.audit.findings for site in sites]
    informed = {
        f.attack: sum(p.metrics["auc"].value for p in f.clients if p.name in names) / len(names)
        for f in simulated
    }
    at_site = {
        f.attack: sum(own[i].metrics["auc"].value for own in audits) / len(names)
        for i, f in enumerate(audits[0])
    }
    for observer in ("outsider", "participant", "server"):
        attacks = [f.attack for f in simulated if f.observer == observer]
        best, local = (max(aucs[attack] for attack in attacks) for aucs in (informed, at_site))
        replayed = max(at_site.get(f"replayed-{attack}", 0) for attack in attacks)
        figures = (f"{best:.3f}", f"{local:.3f}", f"{replayed:.3f}")
        print(ROW.format(clients, observer, *figures, f"{(best - 0.5) / (local - 0.5):.1f}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="any source of images, such as Fashion-MNIST")
    parser.add_argument("--clients", type=int, nargs="+", default=[4, 10])
    arguments = parser.parse_args()
    print(
        ROW.format("clients", "observer", "all data", "site's alone", "replayed", "understated by")
    )
    with tempfile.TemporaryDirectory() as folder:
        for clients in arguments.clients:
            compare(arguments.data, clients, Path(folder))


if __name__ == "__main__":
    main()
