"""Progress on stderr: a live view on a terminal, and plain lines anywhere else."""

import sys
from collections import deque
from datetime import timedelta
from time import monotonic

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ppo_mx.config import Config
from ppo_mx.errors import say
from ppo_mx.run.published import Curve, returns_at
from ppo_mx.run_folder.files import Row

EVALUATION_NOTE_SECONDS = 60
AVERAGED_ITERATIONS = 64
LONGEST_ESTIMATE_SECONDS = 1e9
BAR_WIDTH = 16
DIAGNOSTICS = {
    "entropy": "entropy {:.3g}",
    "policy_kl": "KL {:.2g}",
    "clip_fraction": "clipped {:.0%}",
    "explained_variance": "explained variance {:.2f}",
}


class ProgressReport:
    """The step, speed and time left of a training run, its return beside the published ones, and its diagnostics."""

    def __init__(self, config: Config, published: list[Curve], quiet: bool) -> None:
        self._total_steps = config.total_steps
        self._published = published
        self._quiet = quiet
        self._seconds_per_step: deque[float] = deque(maxlen=AVERAGED_ITERATIONS)
        self._live = None
        console = Console(stderr=True)
        is_terminal = sys.stderr.isatty() and console.is_interactive
        if is_terminal and not quiet and not config.eager:  # The view would draw over a debugger's prompt.
            # What the user's code prints to the same terminal must go above the view.
            self._live = Live(console=console, refresh_per_second=2, redirect_stdout=sys.stdout.isatty())
            self._live.start()
            console.show_cursor()  # A run that is killed would leave it hidden.

    def note(self, message: str) -> None:
        """Print a line, unless the run is quiet."""
        if not self._quiet:
            say(message)

    def show(self, metrics: Row, logged: bool) -> None:
        """Report an iteration. Without a live view, only those that are logged get a line."""
        # A mean of speeds would all but ignore a rare slow iteration, such as one with an auxiliary phase.
        self._seconds_per_step.append(1 / (metrics["steps_per_second"] or 1.0))
        if not self._live and not logged:
            return
        step = int(metrics["step"] or 0)
        position = f"step {step:,}/{self._total_steps:,}"
        score = self._describe_return(step, metrics["return_mean"])
        diagnostics = [
            text.format(metrics[name]) for name, text in DIAGNOSTICS.items() if metrics.get(name) is not None
        ]
        if metrics.get("epsilon"):
            score += f"  epsilon {metrics['epsilon']:.2g}"
        speed = self._describe_speed(step)
        if self._live:
            heading = Table.grid(padding=(0, 1))
            heading.add_row(ProgressBar(self._total_steps, step, BAR_WIDTH), Text(f"{position}  {speed}"))
            self._live.update(Group(heading, Text(score), Text("  ".join(diagnostics))))
        else:
            self.note("  ".join([position, score, *diagnostics, speed]))

    def _describe_return(self, step: int, mean_return: float | None) -> str:
        text = "return -"
        if mean_return is not None:
            text = f"return {mean_return:.1f}"
        published = returns_at(self._published, step)
        if len(published) == 1:
            text += f" (1 published run: {published[0]:.1f})"
        elif published:
            text += f" ({len(published)} published runs: {min(published):.1f} to {max(published):.1f})"
        return text

    def _describe_speed(self, step: int) -> str:
        speed = len(self._seconds_per_step) / sum(self._seconds_per_step)
        seconds_left = max(self._total_steps - step, 0) / speed
        time_left = "decades"
        if seconds_left < LONGEST_ESTIMATE_SECONDS:
            time_left = str(timedelta(seconds=round(seconds_left)))
        return f"{speed:,.0f} steps/s  {time_left} left"

    def close(self) -> None:
        if self._live:
            self._live.stop()


class EvaluationProgress:
    """A line each minute of an evaluation. An agent that stalls can take half an hour, which would look like a hang."""

    def __init__(self) -> None:
        self._noted_at = monotonic()

    def show(self, episodes_ended: int, episodes: int, steps: int) -> None:
        if monotonic() - self._noted_at >= EVALUATION_NOTE_SECONDS:
            self._noted_at = monotonic()
            say(f"Evaluating: {episodes_ended:,}/{episodes:,} episodes ended after {steps:,} steps")
