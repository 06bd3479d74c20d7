"""Table files as a source: one table, or a folder with a table for each device."""

from pathlib import Path

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset, Reading
from fedjax_ssp.data.site_selection import select_files
from fedjax_ssp.data.sources.leaf import is_leaf
from fedjax_ssp.data.sources.source import Source, path_of_test
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.paths import TABLE_SUFFIXES, suffix_of


def _is_table_or_folder(path: Path) -> bool:
    return path.is_dir() or (path.exists() and suffix_of(path) in TABLE_SUFFIXES)


def _is_test_table(path: Path) -> bool:
    # UCI calls the test split of NAME.data NAME.test.
    return suffix_of(path) == ".test" or (_is_table_or_folder(path) and not is_leaf(path))


def _read(config: Config, how: Reading) -> Dataset:
    from fedjax_ssp.data.sources.table_files import read, table_files  # pandas is slow to import

    test = path_of_test(config, "a table", _is_test_table)
    files = table_files(Path(config.data.source), how.reads_literally)
    test_files = table_files(test, how.reads_literally) if test else {}
    if both := {*files.values()} & {*test_files.values()}:
        raise InputError(f"data.test: {min(both)} lies among the devices' tables. Move it out of that folder.")
    return read(select_files(files, config), test_files, config, how)


TABLES = Source(lambda config: _is_table_or_folder(Path(config.data.source)), _read, keys=("test", "columns"))
