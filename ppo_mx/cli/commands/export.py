"""ppo-mx export"""

from dataclasses import dataclass
from pathlib import Path

from ppo_mx.cli.flags import parse_options
from ppo_mx.cli.outputs import output_file
from ppo_mx.cli.policy_options import PolicyOptions
from ppo_mx.cli.presets import Presets
from ppo_mx.extras import require_extra
from ppo_mx.messages import printing_to_stderr


@dataclass(frozen=True, kw_only=True)
class Options(PolicyOptions):
    """Save a run's policy as ONNX: raw observations in, the env's actions out, at any batch size."""

    output: Path
    """An .onnx file."""


def main(arguments: list[str], presets: Presets) -> None:
    options = parse_options(Options, "export", arguments)
    require_extra("onnx", "export")
    with output_file(options.output, (".onnx",)) as draft, printing_to_stderr():
        from ppo_mx.export.check import check_export
        from ppo_mx.export.model import to_onnx
        from ppo_mx.run.saved import load_agent

        agent = load_agent(options.run, options.checkpoint).agent
        draft.write_bytes(to_onnx(agent).SerializeToString())
        check_export(draft, agent)
