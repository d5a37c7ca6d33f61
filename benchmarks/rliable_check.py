"""Compare the report's statistics with rliable's, on random scores: python -m benchmarks.rliable_check"""

import json
import subprocess
import tempfile
import venv
from collections.abc import Callable

import numpy as np

from benchmarks.measure import print_table
from ppo_mx.analysis import statistics

PACKAGES = ["rliable==1.2.0", "arch<8", "pandas<3"]
THRESHOLDS = [0.5, 1.0, 2.0]
THEIRS = """
import json, sys
import numpy as np
from rliable import library, metrics

ours, theirs, thresholds = map(np.array, json.load(sys.stdin))
iqm = library.get_interval_estimates({"": ours}, lambda scores: np.array([metrics.aggregate_iqm(scores)]), reps=10000)
better = library.get_interval_estimates({"": (ours, theirs)}, metrics.probability_of_improvement, reps=2000)
profile = library.create_performance_profile({"": ours}, thresholds, reps=10)[0][""]
print(json.dumps(np.concatenate([np.ravel(part[""]) for part in (*iqm, *better)] + [profile]).tolist()))
"""


def main() -> None:
    ours, theirs = np.random.default_rng(0).lognormal(size=(2, 10, 5)).round(1)  # seeds by games, with ties
    found: list[float] = []
    statistic: Callable[..., float]
    for statistic, methods in (
        (statistics.pooled_interquartile_mean, [list(ours.T)]),
        (statistics.probability_of_improvement, [list(ours.T), list(theirs.T)]),
    ):
        found += [statistic(*methods), *statistics.stratified_interval(statistic, *methods)]
    found += statistics.performance_profile(list(ours.T), np.array(THRESHOLDS)).tolist()
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        subprocess.run([f"{folder}/bin/pip", "install", "--quiet", *PACKAGES], check=True)
        given = json.dumps([ours.tolist(), theirs.tolist(), THRESHOLDS])
        expected = json.loads(subprocess.check_output([f"{folder}/bin/python", "-c", THEIRS], input=given, text=True))
    names = [f"{name}{end}" for name in ("Interquartile mean", "Improvement") for end in ("", ", low", ", high")]
    rows = zip([*names, *(f"Share above {level}" for level in THRESHOLDS)], found, expected, strict=True)
    print_table(["Statistic", "Ours", "rliable"], [[name, f"{one:.4f}", f"{other:.4f}"] for name, one, other in rows])


if __name__ == "__main__":
    main()
