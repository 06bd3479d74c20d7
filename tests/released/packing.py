"""Helps the scripts that write the archives. They run under old releases, so this imports nothing of the package.

To run a script under an old release, copy this folder to `tests/released` in a checkout of that release, and run it
there as a module.
"""

import os
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict


def flat_params(model):
    return {path: np.asarray(leaf) for path, leaf in flatten_dict(model.variables, sep="/").items()}


def pack(folder, archive):
    """Write the folder as an archive. Its configs' paths into the working folder become relative to themselves."""
    for config in Path(folder).rglob("config.toml"):
        config.write_text(config.read_text().replace(str(Path.cwd()), os.path.relpath(folder, config.parent)))
    with tarfile.open(archive, "w:xz") as file:
        file.add(folder, ".")


def write_from_command_line(write_archive):
    """Call `write_archive` with the path on the command line, in an empty folder whose parent is temporary too."""
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "work").mkdir()
        with chdir(Path(folder, "work")):
            write_archive(archive)
