"""python -m benchmarks.kernels: how near a round of training comes to the core's arithmetic rate.

Every figure is a ratio within one run, on one thread and on random images. Use an idle machine.
"""

import time
from collections import Counter
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.speed.measure import matrix_multiply_rate
from benchmarks.speed.workloads import WORKLOADS

PRODUCTS = {"conv2d", "convolution", "convolution_backward", "bmm", "baddbmm_", "mm"}
ROUNDS = 3
COLUMNS = "{:<10}{:>16}{:>16}{:>16}"


class KernelClock(TorchDispatchMode):
    """Adds up the seconds that each of PyTorch's kernels takes."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        self.seconds[func.overloadpacket.__name__] += time.perf_counter() - start
        return result


def main() -> None:
    peak = matrix_multiply_rate()
    print(f"The core multiplies large matrices at {peak / 1e9:.0f} GFLOP/s.")
    print(COLUMNS.format("", "in products", "their rate", "whole round's"))
    for name in ("mlp", "cnn"):
        rounds, operations = WORKLOADS[name].rounds(), ROUNDS * WORKLOADS[name].operations_per_round
        next(rounds)
        clock, whole = KernelClock(), 0.0
        for _ in range(ROUNDS):
            start = time.perf_counter()
            next(rounds)
            whole += time.perf_counter() - start
            with clock:
                next(rounds)
        products = sum(clock.seconds[kernel] for kernel in PRODUCTS)
        shares = products / whole, operations / products / peak, operations / whole / peak
        print(COLUMNS.format(name, *(f"{share:.0%}" for share in shares)))


if __name__ == "__main__":
    main()
