"""How time and memory grow with the envs, the horizon and the run's length: python -m benchmarks.growth"""

from benchmarks.measure import measure, preset_config, print_table
from ppo_mx.errors import say
from ppo_mx.run.announcement import describe_hardware

# The longer Breakout run holds a checkpoint interval, and the shorter CartPole run is the whole preset.
ITERATIONS = {"breakout-standard": 20, "cartpole": 390}
FACTOR = 10


def describe(preset: str) -> list[list[str]]:
    config = preset_config(preset)
    steps = ITERATIONS[preset] * config.num_envs * config.horizon
    cases = {
        "as it is": (steps, []),
        f"{FACTOR}x the envs": (2 * steps, [f"--num-envs={FACTOR * config.num_envs}"]),
        f"{FACTOR}x the horizon": (2 * steps, [f"--horizon={FACTOR * config.horizon}"]),
        f"{FACTOR}x the steps": (FACTOR * steps, []),
    }
    rows = []
    for name, (total_steps, flags) in cases.items():
        say(f"{preset}, {name}")
        run = measure(preset, total_steps, flags)
        figures = f"{1e6 / run.steps_per_second:,.0f}", f"{run.peak_megabytes:,.0f}", f"{run.phase_shares['rest']:.1%}"
        rows.append([f"{preset}, {name}", f"{total_steps:,}", *figures])
    return rows


if __name__ == "__main__":
    print(f"{describe_hardware()}\n")
    print_table(
        ["Run", "Steps", "Microseconds a step", "Peak MB", "Logs, checkpoints and the rest"],
        [row for preset in ITERATIONS for row in describe(preset)],
    )
