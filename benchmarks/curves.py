"""Draw the kept Atari runs beside a published curve: python -m benchmarks.curves"""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ppo_mx.analysis.curves import read_curves
from ppo_mx.analysis.runs import find_runs
from ppo_mx.run_folder.folder import RunFolder

ROOT = Path(__file__).parents[1]
KEPT_RUNS = (ROOT / "experiments/pretrained", ROOT / "benchmarks/results")
# Score by millions of steps, as the mean of three seeds' evaluations:
# https://github.com/sony/nnabla-rl/tree/master/reproductions/algorithms/atari/ppo
PUBLISHED = {
    "Breakout": {
        0.5: 15.4, 1: 23.6, 2: 47.8, 3: 76.2, 4: 142.4, 5: 233.7, 6: 322.2, 7: 321.4, 8: 310.2, 9: 336.6, 10: 352.8,
    },
    "Pong": {0.5: -19.0, 1: 12.9, 1.5: 19.1, 2: 19.2, 2.5: 19.3, 3: 19.8},
}  # fmt: skip


def runs_by_game() -> dict[str, list[RunFolder]]:
    games: dict[str, list[RunFolder]] = {}
    for run in find_runs([folder for folder in KEPT_RUNS if folder.exists()]):
        games.setdefault(run.read_settings()["env"], []).append(run)
    return games


def draw(game: str, runs: list[RunFolder]) -> Figure:
    """Each run's folder is named PRESET or PRESET-seedN."""
    figure = Figure(figsize=(6.5, 3.2))
    axes = figure.subplots()
    for run, curve in zip(runs, read_curves(runs, "return_mean", "steps"), strict=True):
        axes.plot(*curve, label=f"{run.path.name.partition('-seed')[0]}, seed {run.read_settings()['seed']}")
    steps = [millions * 1e6 for millions in PUBLISHED[game]]
    axes.plot(steps, list(PUBLISHED[game].values()), "ko", markersize=4, label="nnabla-rl's PPO, 3 seeds")
    axes.set(xlabel="steps", ylabel=f"{game} score")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.legend(frameon=False, fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.17))
    return figure


if __name__ == "__main__":
    for game, runs in runs_by_game().items():
        draw(game, runs).savefig(ROOT / f"docs/images/{game.lower()}.png", dpi=100, bbox_inches="tight")
