"""Gathering runs into methods, and naming those. Every table and plot pools by comparing the runs' records."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ppo_mx.analysis.runs import Run, describe, differing, select, split
from ppo_mx.config.setting_types import to_flag
from ppo_mx.config.syntax import digest_of
from ppo_mx.run_folder.record import DATA_IN_SETTING

UNNAMED = "ppo"
LONGEST_DIFFERENCES = 80  # characters in a name
MOST_LISTED_FILES = 5


@dataclass
class Pooling:
    """The runs of each method, with what was left out, and notes on what differs."""

    methods: dict[str, list[Run]] = field(default_factory=dict)
    """The runs that count."""
    method_of: dict[Run, str] = field(default_factory=dict)
    """The method of each of those, and of each repeat of a seed."""
    full_names: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, runs: Sequence[Run], title: str, differences: Sequence[str] = ()) -> None:
        """Add a method. A seed counts once on each env: the run that got furthest, and then the first."""
        counted = []
        for repeats in split(runs, lambda run: [run.env, run.record.seed]):
            if len(repeats) > 1:
                repeats.sort(key=_precedence)
            kept = repeats[0]
            counted.append(kept)
            for run in repeats[1:]:
                self.left_out.append(f"{run.folder.path} repeats seed {run.record.seed} of {kept.folder.path}")

        full_name = "  ".join([title, *differences])
        name = full_name
        if len(full_name) > len(title) + LONGEST_DIFFERENCES or name in self.methods:
            name = f"{title} (method {len(self.methods) + 1})"
            self.notes.append(f"{name}: {full_name}")
        self.methods[name] = counted
        self.full_names[name] = full_name
        self.method_of |= dict.fromkeys(runs, name)


def _precedence(run: Run) -> tuple[int, bool, str, int]:
    """Return a sort key for the runs of one seed. Of two copies of a run, the one with more scores comes first."""
    return -run.record.step, not run.is_finished, run.record.started, -len(run.folder.score_paths())


def pool(runs: Mapping[Run, str | None]) -> Pooling:
    """Gather runs into methods. A run with a name joins that group, and the others are pooled by their records."""
    pooling = Pooling()
    grouped = [run for run, name in runs.items() if name is not None]
    for members in split(grouped, runs.get):
        name = str(runs[members[0]])
        pooling.add(members, name)
        differences = _differing_on_one_env(members)
        if differences:
            pooling.notes.append(f"{name} pools runs that differ in {_list_differences(members, differences)}.")

    methods = []
    others = [run for run, name in runs.items() if name is None]
    for members in split(others, lambda run: run.record.label):
        label = members[0].record.label
        of_label = _split_into_methods(members)
        methods += of_label
        if len(of_label) > 1:
            subject = "Runs"
            if label:
                subject = f"Runs labelled {label}"
            differences_text = _list_differences(members, _distinguishing_facts(members))
            pooling.notes.append(f"{subject} that differ in {differences_text} are shown as separate methods.")
    for namesakes in split(methods, _title):
        for method, differences in zip(namesakes, _tell_apart(namesakes), strict=True):
            pooling.add(method, _title(method), differences)
    return pooling


def _split_into_methods(runs: Sequence[Run]) -> list[list[Run]]:
    """Split runs of one label, or of none, so that the runs of a method on each env have equal facts."""
    if runs[0].record.label:
        candidates = [list(runs)]  # A label lets a method have its own settings on each env.
    else:
        candidates = split(runs, _method_facts)
    methods = []
    for candidate in candidates:
        methods += _split_by_facts(candidate, _differing_on_one_env(candidate))
    return methods


def _distinguishing_facts(runs: Sequence[Run]) -> list[str]:
    """Return the names of the facts that keep these runs apart."""
    names = _differing_on_one_env(runs)
    if not runs[0].record.label:
        names += differing([_method_facts(run) for run in runs])
    return list(dict.fromkeys(names))


def _method_facts(run: Run) -> dict[str, Any]:
    return run.record.method | {"library": run.record.library}


def _split_by_facts(runs: Sequence[Run], names: Sequence[str]) -> list[list[Run]]:
    return split(runs, lambda run: select(run.facts, names))


def _differing_on_one_env(runs: Sequence[Run]) -> list[str]:
    """Return the facts in which any two runs on the same env differ."""
    names = []
    for same_env in split(runs, lambda run: run.env):
        names += differing([run.facts for run in same_env])
    return list(dict.fromkeys(names))


# Names


def _title(method: Sequence[Run]) -> str:
    """Return a method's label, or else the name of its preset or module."""
    sources = [run.source for run in method if run.source]
    return method[0].record.label or min(sources, default=UNNAMED)


def _tell_apart(methods: Sequence[Sequence[Run]]) -> list[list[str]]:
    """Return the `name=value` words that follow each method's title. Digests appear only where settings do not do."""
    runs = [run for method in methods for run in method]
    facts = _distinguishing_facts(runs)
    words = [_describe_method(method, facts, only_settings=True) for method in methods]
    for alike in split(range(len(methods)), lambda index: words[index]):
        if len(alike) == 1:
            continue
        remaining = _distinguishing_facts([run for index in alike for run in methods[index]])
        for index in alike:
            all_words = words[index] + _describe_method(methods[index], remaining, only_settings=False)
            words[index] = list(dict.fromkeys(all_words))
    return words


def _describe_method(runs: Sequence[Run], names: Sequence[str], only_settings: bool) -> list[str]:
    """Return `name=value` for those of the named facts that all the runs share, short enough for a legend."""
    run = runs[0]
    varied = differing([select(run.facts, names) for run in runs])
    shown = select(run.facts, [name for name in names if name not in varied])
    if only_settings:
        shown = {name: value for name, value in shown.items() if name in run.settings and name != "data"}
        if shown.get("init_from"):
            shown["init_from"] = run.settings["init_from"]
        # The record holds the contents of a file that a setting names, but a reader knows it by its path.
        if "data" in names:
            for name, value in select(run.facts, run.settings).items():
                if DATA_IN_SETTING in json.dumps(value):
                    shown[name] = run.settings[name]
    for name, value in shown.items():
        if name in ("code", "data") and isinstance(value, dict) and value:
            shown[name] = digest_of(value)
        elif name == "changes" and isinstance(value, list):
            shown[name] = [f"{to_flag(change['values'])}@{change['step']}" for change in value] or None
    if "protocol" in shown:
        shown = _with_named_protocol(run, shown)
    return describe(shown, shown)


def _with_named_protocol(run: Run, facts: dict[str, Any]) -> dict[str, Any]:
    """Let the name of a run's protocol, if it has one, stand for the rules of the game and of the score."""
    if not run.config._suite.name:  # It is a setting of the user's own.
        return facts
    if not run.config._suite.protocol_name():
        return {name: value for name, value in facts.items() if name != "protocol"}
    rules = set(run.setting_names("protocol")) - {"protocol"}
    return {name: value for name, value in facts.items() if name not in rules}


def _list_differences(runs: Sequence[Run], names: Sequence[str]) -> str:
    """List facts by name. For the code and the data, say which files differ."""
    words = []
    for name in names:
        values: list[Any] = [run.facts.get(name) for run in runs]
        if name in ("code", "constants", "data") and all(isinstance(value, dict) for value in values):
            words.append(f"{name} ({', '.join(differing(values)[:MOST_LISTED_FILES])})")
        else:
            words.append(name)
    return ", ".join(words)
