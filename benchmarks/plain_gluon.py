"""Time an update in plain Gluon beside the default one: python -m benchmarks.plain_gluon"""

import tempfile
import time
from statistics import fmean

import ppo_mx
from benchmarks.measure import preset_config, print_table
from ppo_mx.networks import autograd, nd
from ppo_mx.run_folder.folder import RunFolder

ITERATIONS = {"atari-fast": 5, "cartpole": 50}
"""In five iterations, SOAP renews its bases twice in each kind of update."""


def plain_update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> None:
    for minibatch in learner.minibatches(batch):
        with autograd.record():
            data = learner.forward(minibatch)
            loss = ppo_mx.ppo_loss(nd, data, learner.config)["loss"].mean()
        loss.backward()
        learner.apply_gradients()


def both_updates(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> dict[str, float]:
    """Make both updates on the same batch, and log the CPU seconds of each."""
    seconds = {}
    for name, update in (("default", ppo_mx.ppo_update), ("plain", plain_update)):
        began = time.process_time()
        update(learner, batch)
        seconds[name] = time.process_time() - began
    return seconds


def main() -> None:
    """Print the mean times, in float32 and on one thread. The first iteration warms up, and does not count."""
    table = []
    for preset, iterations in ITERATIONS.items():
        config = preset_config(preset)
        config = config.replace(
            update_function=both_updates,
            total_steps=(1 + iterations) * config.num_envs * config.horizon,
            precision="float32",
            workers=1,
            threads=1,
            eval_interval=0,
            log_interval=1,
        )
        with tempfile.TemporaryDirectory() as run_dir:
            _, *rows = RunFolder(ppo_mx.train(config, run_dir, quiet=True)).metrics.rows()
        default = fmean(row["default"] or 0 for row in rows)
        plain = fmean(row["plain"] or 0 for row in rows)
        table.append([preset, f"{1000 * default:,.0f}", f"{1000 * plain:,.0f}", f"{plain / default:.2f}"])
    print_table(["Preset", "Default update, ms", "Plain Gluon, ms", "Ratio"], table)


if __name__ == "__main__":
    main()
