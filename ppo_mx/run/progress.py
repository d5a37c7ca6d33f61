"""Progress on stderr: a bar on a terminal, and plain lines anywhere else."""

import sys
from collections import deque
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ppo_mx.errors import say
from ppo_mx.run_folder.files import Row

EVALUATION_NOTE_SECONDS = 60
AVERAGED_ITERATIONS = 64
LONGEST_ESTIMATE_SECONDS = 1e9


class ProgressReport:
    """The step, the recent return, the speed and the time left of a training run."""

    def __init__(self, first_step: int, total_steps: int, quiet: bool) -> None:
        self._total_steps = total_steps
        self._quiet = quiet
        self._seconds_per_step: deque[float] = deque(maxlen=AVERAGED_ITERATIONS)
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            redirect_stdout=False,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=total_steps, completed=first_step)
        self._shows_bar = sys.stderr.isatty() and not quiet
        if self._shows_bar:
            self._bar.start()

    def note(self, message: str) -> None:
        """Print a line, unless the run is quiet."""
        if not self._quiet:
            say(message)

    def show(self, metrics: Row, logged: bool) -> None:
        """Report an iteration. Without a bar, only those that are logged get a line."""
        # A mean of speeds would all but ignore a rare slow iteration, such as one with an auxiliary phase.
        self._seconds_per_step.append(1 / (metrics["steps_per_second"] or 1.0))
        speed = len(self._seconds_per_step) / sum(self._seconds_per_step)
        step = int(metrics["step"] or 0)
        seconds_left = max(self._total_steps - step, 0) / speed
        time_left = "decades"
        if seconds_left < LONGEST_ESTIMATE_SECONDS:
            time_left = str(timedelta(seconds=round(seconds_left)))
        score = "-"
        if metrics["return_mean"] is not None:
            score = f"{metrics['return_mean']:.1f}"

        line = f"step {step:,}/{self._total_steps:,}  return {score}  {speed:,.0f} steps/s  {time_left} left"
        if self._shows_bar:
            self._bar.update(self._task, completed=step, description=line)
        elif logged:
            self.note(line)

    def close(self) -> None:
        if self._shows_bar:
            self._bar.stop()


class EvaluationProgress:
    """A line each minute of an evaluation. An agent that stalls can take half an hour, which would look like a hang."""

    def __init__(self, episodes: int) -> None:
        self._episodes = episodes
        self._noted_at = monotonic()

    def show(self, episodes_ended: int, steps: int) -> None:
        if monotonic() - self._noted_at >= EVALUATION_NOTE_SECONDS:
            self._noted_at = monotonic()
            say(f"Evaluating: {episodes_ended:,}/{self._episodes:,} episodes ended after {steps:,} steps")
