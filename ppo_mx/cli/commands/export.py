"""ppo-mx export"""

from dataclasses import dataclass
from pathlib import Path

from ppo_mx.cli.flags import parse_options
from ppo_mx.cli.outputs import output_file
from ppo_mx.cli.playing import PolicyOptions
from ppo_mx.extras import require_extra
from ppo_mx.run.saved import load_agent


@dataclass(frozen=True, kw_only=True)
class Options(PolicyOptions):
    """Save a run's policy as ONNX: raw observations in, the env's actions out, at any batch size."""

    output: Path
    """An .onnx file."""


def main(arguments: list[str]) -> None:
    options = parse_options(Options, "export", arguments)
    require_extra("onnx", "export")
    with output_file(options.output, (".onnx",)) as draft:
        agent = load_agent(options.run, options.checkpoint).agent
        from ppo_mx.run.export import to_onnx

        draft.write_bytes(to_onnx(agent).SerializeToString())
