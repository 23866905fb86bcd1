"""What the attacks on the weights add to an audit, and the test of fit to a site's audit.

python -m benchmarks.additions SPEC... [--site]
"""

import argparse
import tempfile
import time
import tomllib
from functools import partial
from pathlib import Path

import tomli_w

from benchmarks.audits.command import fedaudit
from fedaudit.attacks.membership.registry import ATTACKS
from fedaudit.attacks.membership.update_reading import UpdateReading
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Runner
from fedaudit.site.audit import audit_site
from fedaudit.site.opening import open_site
from fedaudit.site.recorded_simulation import record_spec
from fedaudit.site.spec import load_site_spec
from fedaudit.sources.recorded.fit import fit_of


def weight_attacks(spec: Path, folder: Path) -> str:
    """The spec's model has to be a built-in one, since its copy lies in another folder."""
    tables = tomllib.loads(spec.read_text(encoding="utf-8"))
    tables["data"]["source"] = str((spec.parent / tables["data"]["source"]).resolve())
    tables["membership"]["skip"] = sorted({a.name for a in ATTACKS if isinstance(a, UpdateReading)})
    (bare := folder / "bare.toml").write_text(tomli_w.dumps(tables), encoding="utf-8")
    without, whole = (
        fedaudit(folder / f"cache {name}", "run", path, "--out", folder / name)
        for name, path in (("without", bare), ("whole", spec))
    )
    return (
        f"the attacks on the weights add {whole.seconds / without.seconds - 1:.0%} to "
        f"{without.seconds:.0f} s, and {(whole.peak_bytes - without.peak_bytes) / 2**20:.0f} MiB "
        f"to {without.peak_bytes / 2**20:.0f}"
    )


def fit(path: Path, folder: Path) -> str:
    spec, cache = load_site_spec(path), Cache(folder / "cache")
    recording = record_spec(spec, folder / "recording", cache.data_folder)
    site = open_site(recording, spec, cache.data_folder, recording.manifest.sites[0])
    seconds = []
    with Runner(cache, 1, "cpu") as runner:
        # The audit finds the fit in the cache.
        for step in (partial(fit_of, site), partial(audit_site, site, spec)):
            started = time.perf_counter()
            step(runner)
            seconds.append(time.perf_counter() - started)
    return f"the test of fit adds {seconds[0] / seconds[1]:.0%} to {seconds[1]:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.additions", description=__doc__)
    parser.add_argument("specs", type=Path, nargs="+")
    parser.add_argument("--site", action="store_true", help="record each, and time the fit")
    arguments = parser.parse_args()
    for spec in arguments.specs:
        with tempfile.TemporaryDirectory() as name:
            measure = fit if arguments.site else weight_attacks
            print(f"{spec.stem}: {measure(spec, Path(name))}", flush=True)


if __name__ == "__main__":
    main()
