"""Making sure that all ranks are about to train the same run. Hosts may see different files."""

from collections.abc import Mapping, Sequence
from typing import Any

from ppo_mx import trees
from ppo_mx.config.experiment import Experiment
from ppo_mx.errors import InputError
from ppo_mx.parallel.ranks import Ranks


def refuse_disagreement(
    ranks: Ranks, experiment: Experiment, checkpoint: Sequence[Any], data: Mapping[str, str], source: str | None
) -> None:
    if ranks.count == 1:
        return
    facts = {name: value for name, value in experiment.to_data().items() if name != "module_files"}
    policy = checkpoint[0] if checkpoint else {"step": None, "weights": {}}
    facts |= {"the code": experiment.code.digest, "the weights of init_from": source}
    facts |= {"a checkpoint at step": policy["step"], "the weights": trees.checksum("", policy["weights"])[:8]}
    first, *others = ranks.gather(facts | {f"the data file {name}": digest for name, digest in data.items()})
    for rank, theirs in enumerate(others, 1):
        for name in (name for name in first if theirs.get(name, first[name]) != first[name]):
            raise ranks.shared(
                InputError(
                    f"Worker {rank} has {name} {theirs[name]}, but worker 0 has {first[name]}. "
                    "Every host must see the same run folder and the same files."
                )
            )
