"""The scores of random play and of a human on the 57 games.

They are those of Wang et al. 2016 (arXiv:1511.06581), with no-op starts, as DeepMind's dqn_zoo lists them.
"""

import csv
import functools
from pathlib import Path


@functools.cache
def reference_scores() -> dict[str, tuple[float, float]]:
    with Path(__file__).with_name("scores.csv").open(encoding="utf-8") as file:
        return {row["game"]: (float(row["random"]), float(row["human"])) for row in csv.DictReader(file)}
