"""Time what ranks exchange for one minibatch: mpiexec.gforker -n 2 python -m benchmarks.exchange"""

import timeit
from collections.abc import Callable
from statistics import median

import numpy as np

from benchmarks.measure import print_table
from ppo_mx.parallel.ranks import Ranks, split_evenly

STANDARD_WEIGHTS = 1_686_693  # of the conv network on Breakout's 84x84 frames


def main() -> None:
    ranks = Ranks.of_mpi_job()
    np.ones(30_000_000, np.uint8)  # Once malloc has freed a large block, as in training, it keeps MPI's buffers.
    vector = np.zeros(STANDARD_WEIGHTS, np.float32)
    spans = split_evenly(len(vector), ranks.count)
    exchanges: dict[str, Callable[[], object]] = {
        "Summing the gradient": lambda: ranks.sum_own_span(vector, spans),
        "Sharing the new weights": lambda: ranks.exchange_spans(vector, spans),
        "Summing one number": lambda: ranks.sum(1),
    }
    with ranks.own_cores():
        seconds = {name: median(timeit.repeat(call, number=1, repeat=200)) for name, call in exchanges.items()}
    if ranks.is_leader:
        print_table([f"{ranks.count} ranks", "ms"], [[name, f"{1e3 * time:.3f}"] for name, time in seconds.items()])


if __name__ == "__main__":
    main()
