"""A site's own data, and the ways in which a study reads it."""

import time
from collections.abc import Callable
from pathlib import Path

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset, Reading
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.sources.load import read_data
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.disclosure.private_file import PrivateSiteFile
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.inputs.paths import file_digest
from fedjax_ssp.setup.validation import with_validation

_MAX_HASHED_BYTES = 2**30
# File times are coarse, so a file that was written this recently could change again and keep its time.
_SETTLING_NANOSECONDS = 3 * 10**9


class SiteData:
    """The file or folder that `join --data` names. `secret` keys the hashes of its content."""

    def __init__(self, path: Path, secret: bytes) -> None:
        self.path = path
        self._secret = secret
        self._digest_by_status: dict[tuple[int, ...], str] = {}

    def files(self) -> list[Path]:
        return sorted(path for path in (self.path, *self.path.glob("**/*")) if path.is_file())

    def version(self) -> str:
        """Return a text that changes whenever the data does. It goes into stored hashes, so its form must stay."""
        if self.path.is_file() and self.path.stat().st_size < _MAX_HASHED_BYTES:
            return self._digest()
        return repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in self.files()])

    def _digest(self) -> str:
        """Return the file's digest, without reading it again each time that a waiting study is asked for."""
        stat = self.path.stat()
        status = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        if known := self._digest_by_status.get(status):
            return known
        has_settled = time.time_ns() - stat.st_ctime_ns > _SETTLING_NANOSECONDS
        digest = file_digest(self.path)
        self._digest_by_status = {status: digest} if has_settled else {}
        return digest

    def as_source(self, config: Config) -> Config:
        """Return the config with this data as its `data.source`."""
        return config.model_copy(update={"data": config.data.model_copy(update={"source": str(self.path)})})

    def read(self, config: Config, consent: Consent, describes: bool = False) -> Dataset:
        """Read all rows, with no split."""
        return read_data(None, self.as_source(config), Reading(consent, False, consent.translation, describes))

    def split(self, config: Config, consent: Consent, place: int, earlier: Encoding | None = None) -> SiteFile:
        """Read the rows, and hold some out. `earlier` is the encoding of an older run that is being continued."""
        return SiteFile(with_validation(config, None), str(self.path), place, self._secret, consent, earlier)

    def split_privately(self, config: Config, consent: Consent, noised: Callable[[int], int]) -> SiteFile:
        """Read the rows for example-level privacy. `noised` turns the number of people into one that may leave."""
        return PrivateSiteFile(with_validation(config, None), str(self.path), self._secret, consent, noised)
