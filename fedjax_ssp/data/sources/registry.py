"""The list of all sources of data."""

from pathlib import Path

from fedjax_ssp.config import Config
from fedjax_ssp.data.sources.builtin import BUILT_IN, BUILT_IN_SETS
from fedjax_ssp.data.sources.images.folders import IMAGE_FOLDERS
from fedjax_ssp.data.sources.leaf import LEAF
from fedjax_ssp.data.sources.npz import NPZ
from fedjax_ssp.data.sources.source import Source
from fedjax_ssp.data.sources.tables import TABLES
from fedjax_ssp.data.sources.text.documents import JSON_LINES, PLAIN_TEXT
from fedjax_ssp.data.sources.text.token_files import TOKEN_FILES
from fedjax_ssp.data.sources.tfds import TFDS
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.inputs.paths import TABLE_SUFFIXES

# The first that recognises `data.source` reads it. Names come before paths. Text comes before tables, since a .txt or
# a .jsonl can be either. Tables come last, since they take any folder.
SOURCES = [BUILT_IN, TFDS, TOKEN_FILES, JSON_LINES, PLAIN_TEXT, IMAGE_FOLDERS, LEAF, NPZ, TABLES]


def find_source(config: Config) -> Source | None:
    """Return the source that recognises `data.source`, if any does."""
    return next((source for source in SOURCES if source.recognises(config)), None)


def require_source(config: Config) -> Source:
    """Return the source that recognises `data.source`, or raise an error that says what can be read."""
    source, path = find_source(config), Path(config.data.source)
    if source and config.data.test and "test" not in source.keys:
        raise InputError(
            f"data.test: is for data in files that can have a test split, and not for {config.data.source}"
        )
    if source is None and not path.exists():
        raise InputError(f"data.source: {path} does not exist.{suggest(path.name, BUILT_IN_SETS)}")
    if source is None:
        raise InputError(
            f"data.source: {path} is not a table ({', '.join(TABLE_SUFFIXES)}), an .npz, LEAF's .json, or for "
            "next_token a .bin"
        )
    return source
