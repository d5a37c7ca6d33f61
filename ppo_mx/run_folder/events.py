"""The tracker that writes TensorBoard's event file."""

from collections.abc import Mapping
from typing import Any

from tensorboardX import SummaryWriter
from tensorboardX.summary import hparams

from ppo_mx.config.setting_types import to_flag
from ppo_mx.run_folder.folder import RunFolder

SUFFIX = ".ppo_mx"
"""It tells our event files from any that the user writes into the run folder."""
COMPARED_METRICS = ("train/return_mean", "evaluation/mean_return")


class TensorBoardTracker:
    """A run's event file. It begins anew at every start, so a resumed run repeats no step."""

    def __init__(self, folder: RunFolder, settings: Mapping[str, Any]) -> None:
        path = folder.path.absolute()  # tensorboardX would take a name such as "s3:x" for an address.
        for old_file in path.glob(f"events.out.tfevents.*{SUFFIX}"):
            old_file.unlink()
        # purge_step makes an open TensorBoard start over.
        self._writer = SummaryWriter(str(path), filename_suffix=SUFFIX, purge_step=0, max_queue=0, flush_secs=1)
        # On a full disk the writer's thread dies. Then nothing may wait for its queue: not a new event, for which
        # max_queue=0 lifts the limit, and not Python's exit.
        self._writer.file_writer.event_writer._event_queue.cancel_join_thread()
        self._add_hyperparameters(settings)

    def _add_hyperparameters(self, settings: Mapping[str, Any]) -> None:
        values: dict[str, Any] = {}
        for name, value in settings.items():
            if isinstance(value, int | float):
                values[name] = value
            else:
                values[name] = to_flag(value)
        # SummaryWriter.add_hparams would put them in a subfolder, which TensorBoard shows as another run.
        for summary in hparams(values, dict.fromkeys(COMPARED_METRICS, 0)):
            self._writer.file_writer.add_summary(summary)

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        for name, number in numbers.items():
            self._writer.add_scalar(name, number, step)
        self._writer.flush()  # A write that failed in the thread fails again here.

    def close(self, summary: Mapping[str, Any]) -> None:
        self._writer.close()
