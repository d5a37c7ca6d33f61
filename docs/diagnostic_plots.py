"""Train the runs of guides/not-learning.md and draw its plots: python docs/diagnostic_plots.py"""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import ppo_mx
from experiments.hyperparams.cartpole import config as cartpole
from experiments.hyperparams.pendulum import config as pendulum
from ppo_mx.config.setting_types import to_flag

IMAGES = Path(__file__).with_name("images")
LOG_INTERVAL = 2_000


class Plot(NamedTuple):
    metrics: list[str]
    config: ppo_mx.Config
    mistakes: list[dict[str, Any]]
    """The settings that each unhealthy run changes."""
    last_axis: dict[str, Any]


PLOTS = [
    Plot(["entropy"], cartpole, [{"learning_rate": 0.02}, {"entropy_weight": 1.0}], {}),
    Plot(["clip_fraction", "policy_kl"], pendulum, [{"learning_rate": 0.05}, {"learning_rate": 1e-5}], {}),
    Plot(["explained_variance"], pendulum, [{"scale_rewards": False}], {"ylim": (-0.2, 1.05)}),
    Plot(["value_std"], pendulum, [{"activation": "relu", "learning_rate": 0.3}], {}),
    Plot(["epsilon"], cartpole, [{"epsilon": ppo_mx.Schedule(1.0, 0.0, 1_000_000)}], {}),
]


def draw(plot: Plot, folder: Path) -> None:
    """Plot the return and the metrics of a preset, beside those of its mistakes."""
    runs = []
    for number, settings in enumerate([{}, *plot.mistakes]):
        label = ", ".join(f"{name} {to_flag(value)}" for name, value in settings.items()) or "healthy"
        config = plot.config.replace(**settings, label=label, total_steps=99_840, log_interval=LOG_INTERVAL)
        runs.append(ppo_mx.train(config, folder / str(number), quiet=True))
    figure = ppo_mx.results(*runs).plot(["return_mean", *plot.metrics], width=7.5)
    figure.axes[-1].set(**plot.last_axis)
    figure.savefig(IMAGES / f"diagnostic-{plot.metrics[-1].replace('_', '-')}.png", dpi=110)


if __name__ == "__main__":
    for each in PLOTS:
        with tempfile.TemporaryDirectory() as temporary:
            draw(each, Path(temporary))
