"""The file that a command's --output names."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ppo_mx.errors import InputError
from ppo_mx.run_folder.files import writing


@contextmanager
def output_file(path: Path, suffixes: Sequence[str]) -> Iterator[Path]:
    """Yield a draft to write. It replaces `path` only once it is whole, and the path is then printed."""
    path = path.expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"--output must name a {' or '.join(suffixes)} file, not {path}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        drafts = tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent.absolute())
    except OSError as error:
        raise InputError(f"Cannot write to {path.parent}: {error.strerror}.") from None
    with drafts as folder, writing(path):
        draft = Path(folder, f"draft{path.suffix.lower()}")
        yield draft
        draft.replace(path)
    print(path)
