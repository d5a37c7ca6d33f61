"""The warnings of a run that is not learning. Each is a threshold on a logged metric."""

from collections import deque
from statistics import median
from typing import NamedTuple

from ppo_mx.run_folder.files import Row

GUIDE = "docs/guides/not-learning.md"


class Symptom(NamedTuple):
    """A metric that has passed its threshold, and what that means."""

    metric: str
    side: str
    """Whether it is unhealthy "below" the threshold or "above"."""
    threshold: float
    meaning: str
    advice: str
    watched_share: float = 1.0
    """The first part of total_steps, in which it counts."""
    window: int = 5
    """The threshold applies to the median of this many iterations, so that an odd update raises no alarm."""

    def is_shown_by(self, value: float) -> bool:
        if self.side == "below":
            return value < self.threshold
        return value > self.threshold


DEAD_NETWORK = Symptom(
    "value_std",
    "below",
    1e-4,
    "the network gives every observation the same value",
    "Try a lower learning_rate. If it was so from the start, check that the observations differ.",
)
LARGE_UPDATES = Symptom(
    "policy_kl",
    "above",
    1.0,
    "each update replaces the policy with a very different one",
    "Try a lower learning_rate, or fewer epochs.",
)
WRECKING_UPDATE = Symptom(
    "policy_kl",
    "above",
    5.0,
    "one update has all but ruled out the actions that the policy took",
    "Try a lower learning_rate.",
    window=1,
)
COLLAPSED_ENTROPY = Symptom(
    "entropy",
    "below",
    0.01,
    "the policy has stopped exploring early",
    "Unless the task is solved, try a lower learning_rate or a higher entropy_weight.",
    watched_share=0.2,  # A policy that has learned its task may rightly become certain.
)


class HealthCheck:
    """Watches a run's metrics, and names each symptom once."""

    def __init__(self, total_steps: int, has_discrete_actions: bool) -> None:
        symptoms = [DEAD_NETWORK, LARGE_UPDATES]
        if has_discrete_actions:  # A narrow density has a low entropy and large KLs in healthy runs.
            symptoms += [WRECKING_UPDATE, COLLAPSED_ENTROPY]
        self._total_steps = total_steps
        self._recent: dict[Symptom, deque[float]] = {}
        for symptom in symptoms:
            self._recent[symptom] = deque(maxlen=symptom.window)

    def notes(self, metrics: Row) -> list[str]:
        """Take an iteration's metrics, and return a note for each symptom that shows for the first time."""
        step = int(metrics["step"] or 0)
        notes = []
        for symptom, recent in list(self._recent.items()):
            value = metrics.get(symptom.metric)
            if value is None or step > symptom.watched_share * self._total_steps:
                continue
            recent.append(value)
            if len(recent) == symptom.window and symptom.is_shown_by(median(recent)):
                del self._recent[symptom]
                evidence = f"{symptom.metric} is {median(recent):.2g}, {symptom.side} {symptom.threshold:g}"
                warning = f"Warning at step {step:,}: {symptom.meaning} ({evidence})."
                notes.append(f'{warning} {symptom.advice} See "My run does not learn" in the manual: {GUIDE}')
        return notes
