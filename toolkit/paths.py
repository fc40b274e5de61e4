"""The interpretation of every path that a user passes."""

import os
import re
from pathlib import Path

from toolkit.errors import require

# `Path` collapses "gs://bucket" to "gs:/bucket". A single letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+:[/\\]")


def expand_path(path: str | Path) -> Path:
    """Expand a leading `~`, and reject anything that is not a local path.

    Args:
        path: A file or directory, which need not exist.

    Returns:
        The path, still relative if it was relative.

    Raises:
        InputError: `path` is a URL, or contains a null character.
    """
    text = os.fspath(path)
    require(not _URL.match(text), f"{text} is a URL: pass a path on a local or mounted file system")
    require("\0" not in text, f"the path {text!r} contains a null character")
    # Unlike `Path.expanduser`, this accepts a name such as "~draft", which is not a user's.
    return Path(os.path.expanduser(text))  # noqa: PTH111
