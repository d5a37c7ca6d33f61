"""Gather the kept runs' learning curves, for the progress line: python -m benchmarks.publish"""

import json
from pathlib import Path
from typing import Any

from ppo_mx.config.experiment import base_config
from ppo_mx.run.published import CURVES_FILE, published_record, training_facts
from ppo_mx.run_folder.folder import CONFIG, RunFolder

ROOT = Path(__file__).parents[1]


def kept_runs() -> list[RunFolder]:
    """Return the runs that the repository keeps. Of two with the same seed, the first is the one that counts."""
    files = [*sorted(ROOT.glob(f"benchmarks/*/*/{CONFIG}")), *sorted(ROOT.glob(f"experiments/pretrained/*/{CONFIG}"))]
    return [RunFolder(file.parent) for file in files]


def gather(runs: list[RunFolder]) -> list[dict[str, Any]]:
    """Return an entry for each method and task. A run that its settings alone do not describe is left out."""
    entries: dict[str, dict[str, Any]] = {}
    for run in runs:
        settings = run.read_settings()
        config = base_config(settings)
        record = run.read_record()
        facts = training_facts(published_record(settings), config)
        has_changed = training_facts(record, config)["changes"]
        if has_changed or settings["module_files"] or config.init_from:
            print(f"{run.path} is left out: it has code, first weights or changes of its own.")
            continue
        key = json.dumps(facts, sort_keys=True)
        entry = entries.setdefault(key, {"env": facts["env"], "settings": settings, "curves": []})
        if any(curve["seed"] == record.seed for curve in entry["curves"]):
            continue
        steps, returns = run.metrics.column("return_mean")
        entry["curves"].append(
            {"seed": record.seed, "steps": steps.astype(int).tolist(), "returns": returns.round(2).tolist()}
        )
    return list(entries.values())


def main() -> None:
    lines = [json.dumps(entry, separators=(",", ":")) for entry in gather(kept_runs())]
    CURVES_FILE.write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")


if __name__ == "__main__":
    main()
