"""`describe` for Python programs. It stands apart from `train` and `evaluate`, which import JAX."""

from pathlib import Path
from typing import Any

from fedjax_ssp.config import Config, checked_config
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.storage.in_buckets import optional_output_folder


def describe(
    data: Frames | None = None, config: Config | None = None, *, out: str | Path | None = None
) -> list[dict[str, Any]]:
    """Return Table 1, as the rows of `table1.csv`: each column at each site and at all, with small counts rounded.

    Args:
        data: From `from_frame`. Default: what `config.data.source` names.
        config: Default: `Config()`.
        out: A folder for `table1.csv` and a page of plots.

    Example:
        >>> frame = pd.DataFrame(x, columns=["age", "dose", "weight"]).assign(ill=y)
        >>> [row["level"] for row in fs.describe(fs.from_frame(frame, label="ill")) if row["column"] == "ill"]
        [None, 'no', 'yes']
    """
    from fedjax_ssp.analysis import local_description  # it imports pandas

    config = checked_config(config)
    with optional_output_folder(out) as folder:
        return local_description.describe(config, data, folder).rows
