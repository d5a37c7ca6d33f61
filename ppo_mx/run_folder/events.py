"""TensorBoard's event file, which mirrors the CSVs."""

from typing import Any

from tensorboardX import SummaryWriter
from tensorboardX.summary import hparams

from ppo_mx.config.setting_types import to_flag
from ppo_mx.run_folder.files import Row, writing
from ppo_mx.run_folder.folder import RunFolder

SUFFIX = ".ppo_mx"
"""It tells our event files from any that the user writes into the run folder."""
COMPARED_METRICS = ("train/return_mean", "evaluation/mean_return")


class EventLog:
    """A run's event file. It is rebuilt from the CSVs at every start, so a resumed run repeats no step."""

    def __init__(self, folder: RunFolder, settings: dict[str, Any]) -> None:
        self._path = folder.path.absolute()  # tensorboardX would take a name such as "s3:x" for an address.
        with writing(self._path):
            for old_file in self._path.glob(f"events.out.tfevents.*{SUFFIX}"):
                old_file.unlink()
            # purge_step makes an open TensorBoard start over.
            self._writer = SummaryWriter(
                str(self._path), filename_suffix=SUFFIX, purge_step=0, max_queue=0, flush_secs=1
            )
        # On a full disk the writer's thread dies. Then nothing may wait for its queue: not a new event, for which
        # max_queue=0 lifts the limit, and not Python's exit.
        self._writer.file_writer.event_writer._event_queue.cancel_join_thread()
        self._add_hyperparameters(settings)
        for row in folder.metrics.rows():
            self.add("train", row)
        for row in folder.evaluations.rows():
            self.add("evaluation", row)

    def _add_hyperparameters(self, settings: dict[str, Any]) -> None:
        values: dict[str, Any] = {}
        for name, value in settings.items():
            if isinstance(value, int | float):
                values[name] = value
            elif name != "module_files":
                values[name] = to_flag(value)
        # SummaryWriter.add_hparams would put them in a subfolder, which TensorBoard shows as another run.
        for summary in hparams(values, dict.fromkeys(COMPARED_METRICS, 0)):
            self._writer.file_writer.add_summary(summary)

    def add(self, group: str, row: Row) -> None:
        """Log a row of a CSV, with each number as `group/name`."""
        step = int(row["step"] or 0)
        for name, value in row.items():
            if name != "step" and value is not None:
                self._writer.add_scalar(f"{group}/{name}", value, step)
        with writing(self._path):  # A write that failed in the thread fails again here.
            self._writer.flush()

    def close(self) -> None:
        with writing(self._path):
            self._writer.close()
