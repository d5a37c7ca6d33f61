"""Train the `atari-fast` preset. Every setting is a flag: see --help."""

from experiments.cli import run_script

if __name__ == "__main__":
    run_script("atari-fast")
