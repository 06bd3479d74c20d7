"""The few requests that a bucket must answer, through each cloud's own client."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from fedjax_ssp.errors import InputError, missing_extra
from fedjax_ssp.inputs.paths import Url

PARALLEL_TRANSFERS = 8
_CONNECT_SECONDS = 10
_RETRY_SECONDS = 20


class Stored(NamedTuple):
    """What a listing says about an object."""

    size: int
    version: str  # it changes whenever the content does


class BucketError(OSError):
    """A request has failed, in spite of the client's own retries."""


class Store(Protocol):
    """One bucket. An object appears whole or not at all."""

    def objects(self, prefix: str, delimiter: str = "") -> dict[str, Stored]: ...

    def download(self, name: str, path: Path) -> None: ...

    def upload(self, name: str, path: Path) -> None: ...

    def delete(self, name: str) -> None: ...

    def read(self, name: str) -> tuple[bytes, str] | None:
        """Return a small object's content and version, or None if it is absent."""

    def swap(self, name: str, content: bytes, version: str | None) -> bool:
        """Write the object only if it still has this version, or with None is absent. Return whether it had."""


def open_store(url: Url) -> Store:
    """Return the URL's bucket. The client finds its credentials as the cloud's own tools do."""
    if importlib.util.find_spec("boto3" if url.scheme == "s3" else "google.cloud.storage") is None:
        raise missing_extra(str(url), "buckets")
    with requesting():
        return _S3(url.bucket) if url.scheme == "s3" else _Gcs(url.bucket)


@contextmanager
def requesting() -> Iterator[None]:
    """Turn any of the clients' many exceptions into a `BucketError`."""
    try:
        yield
    except (BucketError, InputError):
        raise
    except Exception as error:
        raise BucketError(" ".join(str(error).split())[:400] or type(error).__name__) from error


class _S3:
    def __init__(self, bucket: str) -> None:
        import boto3
        from botocore.config import Config

        settings = Config(
            connect_timeout=_CONNECT_SECONDS,
            retries={"mode": "standard"},
            max_pool_connections=10 * PARALLEL_TRANSFERS + 1,  # a large file goes in ten parts at once
        )
        self._client = boto3.client("s3", config=settings)
        self._bucket = bucket

    def objects(self, prefix: str, delimiter: str = "") -> dict[str, Stored]:
        lister = self._client.get_paginator("list_objects_v2")
        pages = lister.paginate(Bucket=self._bucket, Prefix=prefix, **({"Delimiter": delimiter} if delimiter else {}))
        return {item["Key"]: Stored(item["Size"], item["ETag"]) for page in pages for item in page.get("Contents", ())}

    def download(self, name: str, path: Path) -> None:
        with path.open("wb") as file:
            self._client.download_fileobj(self._bucket, name, file)

    def upload(self, name: str, path: Path) -> None:
        self._client.upload_file(str(path), self._bucket, name)

    def delete(self, name: str) -> None:
        self._client.delete_object(Bucket=self._bucket, Key=name)

    def read(self, name: str) -> tuple[bytes, str] | None:
        try:
            answer = self._client.get_object(Bucket=self._bucket, Key=name)
        except self._client.exceptions.NoSuchKey:
            return None
        return answer["Body"].read(), answer["ETag"]

    def swap(self, name: str, content: bytes, version: str | None) -> bool:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            self._client.put_object(Bucket=self._bucket, Key=name, Body=content, **condition)
        except self._client.exceptions.ClientError as error:
            if error.response["Error"]["Code"] in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                return False
            raise
        return True


class _Gcs:
    def __init__(self, bucket: str) -> None:
        from google.cloud.storage import Client
        from google.cloud.storage.retry import DEFAULT_RETRY

        self._bucket = Client(project=None).bucket(bucket)
        # The default tries for two minutes. Only a transfer, which can resume, is worth that.
        self._briefly = {"retry": DEFAULT_RETRY.with_timeout(_RETRY_SECONDS), "timeout": (_CONNECT_SECONDS, 60)}

    def objects(self, prefix: str, delimiter: str = "") -> dict[str, Stored]:
        blobs = self._bucket.list_blobs(prefix=prefix, delimiter=delimiter or None, **self._briefly)
        return {blob.name: Stored(blob.size, f"{blob.generation} {blob.crc32c}") for blob in blobs}

    def download(self, name: str, path: Path) -> None:
        with path.open("wb") as file:
            self._bucket.blob(name).download_to_file(file)

    def upload(self, name: str, path: Path) -> None:
        self._bucket.blob(name).upload_from_filename(str(path))

    def delete(self, name: str) -> None:
        from google.api_core.exceptions import NotFound

        with suppress(NotFound):
            self._bucket.delete_blob(name, **self._briefly)

    def read(self, name: str) -> tuple[bytes, str] | None:
        from google.api_core.exceptions import NotFound

        # The version first. If the content is then newer, a swap fails, which is safe.
        if (blob := self._bucket.get_blob(name, **self._briefly)) is None:
            return None
        try:
            return self._bucket.blob(name).download_as_bytes(**self._briefly), str(blob.generation)
        except NotFound:
            return None

    def swap(self, name: str, content: bytes, version: str | None) -> bool:
        from google.api_core.exceptions import NotFound, PreconditionFailed

        try:
            self._bucket.blob(name).upload_from_string(content, if_generation_match=int(version or 0), **self._briefly)
        except PreconditionFailed:
            return False
        except NotFound as error:
            raise BucketError("the bucket does not exist (404)") from error
        return True
