"""How long a mistyped spec takes to refuse, beside the import of PyTorch.

python -m benchmarks.typo
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATS = 3
TYPOS = {
    "a key of a table": "[federation]\nroudns = 3",
    "a defence's name": '[[defenses]]\nname = "dp_sgd"',
    "a defence's key": '[[defenses]]\nname = "dp-sgd"\nepsilom = 1.0',
}


def seconds(*arguments: str, status: int) -> float:
    """Return the median time of a new Python with these arguments, which must exit so."""
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], capture_output=True, check=False)
        times.append(time.perf_counter() - started)
        if done.returncode != status:
            sys.exit(done.stderr.decode())
    return statistics.median(times)


def main() -> None:
    importing = seconds("-c", "import torch", status=0)
    print(f"Importing PyTorch: {importing:.2f} s")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "audit.toml")
        for name, text in TYPOS.items():
            spec.write_text(f'[data]\nsource = "digits"\n{text}\n')
            taken = seconds("-m", "fedaudit", "check", str(spec), status=2)
            ratios.append(taken / importing)
            print(f"A typo in {name}: {taken:.2f} s, or {ratios[-1]:.2f} of that")
    if max(ratios) >= 1:
        sys.exit("A typo took longer to refuse than PyTorch takes to import.")


if __name__ == "__main__":
    main()
