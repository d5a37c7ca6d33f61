"""TensorBoard event files, which mirror the CSVs."""

import time
from typing import Any

from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter

from ppo_mx.config.setting_types import to_flag
from ppo_mx.run_folder.files import writing
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.run_folder.tables import Row


class EventLog:
    """It is rebuilt from the CSVs at every start, so a resumed run repeats no step."""

    def __init__(self, folder: RunFolder, settings: dict[str, Any]) -> None:
        self._path = folder.path.absolute() / f"events.out.tfevents.{time.time_ns()}.ppo_mx"
        with writing(self._path):
            for old in folder.path.glob("events.out.tfevents.*.ppo_mx"):
                old.unlink()
            self._writer = RecordWriter(str(self._path))
        self._write(file_version="brain.Event:2")
        self._write(step=0, session_log=SessionLog(status=SessionLog.START))  # An open TensorBoard starts over.
        hyperparameters = {
            name: value if isinstance(value, int | float) else to_flag(value)
            for name, value in settings.items()
            if name != "module_files"
        }
        for part in summary.hparams(hyperparameters, {"train/return_mean": 0, "evaluation/mean_return": 0}):
            self._write(summary=part)
        for group, table in (("train", folder.metrics), ("evaluation", folder.evaluations)):
            for row in table.rows():
                self.add(group, row)

    def _write(self, **fields: Any) -> None:
        with writing(self._path):
            self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()

    def add(self, group: str, row: Row) -> None:
        for name, value in row.items():
            if name != "step" and value is not None:
                self._write(step=int(row["step"] or 0), summary=summary.scalar(f"{group}/{name}", value))

    def close(self) -> None:
        with writing(self._path):
            self._writer.close()
