# SHIM
from typing import Any

from ppo_mx.config.experiment import with_defaults
from ppo_mx.run.planning import plan_run


def identity(settings: Any) -> Any:
    return {k: v for k, v in with_defaults(settings).items() if k not in ("module_files", "workers", "threads")}


def probed(experiment: Any) -> Any:
    plan = plan_run(experiment)
    return plan.experiment, plan.env


def refuse_other_run(folder: Any, experiment: Any, flag: str) -> None:
    plan_run(experiment).refuse_other_run(folder, flag)
