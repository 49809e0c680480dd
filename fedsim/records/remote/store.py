"""A prefix in S3 or Google Cloud Storage, through pyarrow. Credentials come from the environment alone."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from fedsim.errors import BadInput

_ADDRESS = re.compile(r"(?P<scheme>s3|gs):/+(?P<bucket>[^/?]*)(?P<prefix>[^?]*)\??(?P<options>.*)", re.I | re.S)
_OPTIONS = {"s3": ("endpoint_override", "scheme", "region"), "gs": ("endpoint_override", "scheme")}
_CREDENTIALS = {"s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", "gs": "GOOGLE_APPLICATION_CREDENTIALS"}
_AT_ONCE = 8  # requests, since a small file's time is mostly latency
_PATIENCE_SECONDS = 10  # for a store that sends nothing. The mirror then tries again by itself


class StoredFile(NamedTuple):
    """An object's size, and when it was written by the store's own clock."""

    size: int
    written_at: float


def is_address(out: str | os.PathLike[str]) -> bool:
    """Whether this names a place in an object store, and not a folder. A `Path` keeps only one of the two slashes."""
    return bool(re.match(r"(s3|gs):/|[a-z][a-z0-9]+://", os.fspath(out), re.I))


class Store:
    """The objects under one prefix, by their names relative to it. A request that fails raises `OSError`."""

    def __init__(self, address: str | os.PathLike[str]) -> None:
        """Checks the address, and contacts nothing. No message repeats an address that may hold a secret."""
        if not (parts := _ADDRESS.fullmatch(os.fspath(address))):
            raise BadInput(f"{os.fspath(address).partition(':')[0]}://: fedsim knows only s3:// and gs:// addresses.")
        self._scheme, self._options = parts["scheme"].lower(), dict(parse_qsl(parts["options"]))
        self._bucket = parts["bucket"]
        named = self._bucket.removeprefix("anonymous@") if self._scheme == "gs" else self._bucket
        known = _OPTIONS[self._scheme]
        if re.search("[:@]", named) or self._options.keys() - known or "@" in "".join(self._options.values()):
            raise BadInput(
                f"{self._scheme}://: an address may have no credentials, and no options but {', '.join(known)}. "
                f"Put credentials in the environment, as in {_CREDENTIALS[self._scheme]}."
            )
        folders = [name for name in parts["prefix"].split("/") if name]
        if not (named and folders) or {".", ".."} & set(folders):
            raise BadInput(
                f"{os.fspath(address)}: give a bucket and a folder in it, as in {self._scheme}://bucket/runs/a."
            )
        self._root, self.name = "/".join([named, *folders]), folders[-1]
        self.address = "/".join([f"{self._scheme}://{self._bucket}", *folders])
        self.address += f"?{parts['options']}" if self._options else ""
        self._file_system: Any = None

    def files(self, folder: str = "") -> dict[str, StoredFile]:
        """All objects in or below a folder."""
        from pyarrow import fs

        selector = fs.FileSelector(f"{self._root}/{folder}".rstrip("/"), allow_not_found=True, recursive=True)
        with self._request() as file_system:
            found = {
                info.path.removeprefix(f"{self._root}/"): StoredFile(info.size, info.mtime_ns / 1e9)
                for info in file_system.get_file_info(selector)
                if info.is_file
            }
        # Such a name is valid in a store, and as a path would lead out of the local folder.
        return {name: file for name, file in found.items() if not {"", ".", ".."} & set(name.split("/"))}

    def write(self, name: str, content: bytes) -> None:
        """Replaces an object in one step."""
        path = f"{self._root}/{name}"
        with self._request() as file_system, file_system.open_output_stream(path, compression=None) as stream:
            stream.write(content)

    def delete(self, name: str) -> None:
        """Deletes an object, if it is there."""
        with suppress(FileNotFoundError), self._request() as file_system:
            file_system.delete_file(f"{self._root}/{name}")

    def download(self, files: dict[str, StoredFile], folder: Path) -> None:
        """Copies these objects into a local folder, with their times."""

        def one(name: str) -> None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            path = f"{self._root}/{name}"
            with self._request() as file_system, file_system.open_input_stream(path, compression=None) as stream:
                (folder / name).write_bytes(stream.read())
            os.utime(folder / name, (files[name].written_at,) * 2)

        for_each(one, files)

    @contextmanager
    def _request(self) -> Iterator[Any]:
        """Gives pyarrow's file system. For Google's store it raises errors of other classes too, as for credentials."""
        from pyarrow import ArrowException

        try:
            yield self._connected()
        except ArrowException as error:
            raise OSError(str(error)) from error

    def _connected(self) -> Any:
        from pyarrow import fs  # which takes a while, and a local run never needs

        if self._file_system is None and self._scheme == "gs":
            options = urlencode(self._options | {"retry_limit_seconds": _PATIENCE_SECONDS})
            self._file_system = fs.FileSystem.from_uri(f"gs://{self._bucket}?{options}")[0]
        elif self._file_system is None:
            endpoint = self._options.get("endpoint_override") or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
            region = self._options.get("region") or _variable("AWS_REGION", "AWS_DEFAULT_REGION")
            if endpoint:  # or Amazon's client would ask a cloud's metadata address for what the environment lacks
                os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
            self._file_system = fs.S3FileSystem(
                endpoint_override=endpoint,
                scheme=self._options.get("scheme"),
                region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(self._bucket)),
                connect_timeout=_PATIENCE_SECONDS,
                request_timeout=_PATIENCE_SECONDS,
                retry_strategy=fs.AwsDefaultS3RetryStrategy(max_attempts=2),
                background_writes=False,
            )
        return self._file_system


def for_each(request: Callable[[str], None], names: Iterable[str]) -> None:
    """Makes a request for each name, several at once. The first that fails is raised, and ends the rest."""
    with ThreadPoolExecutor(_AT_ONCE, "fedsim-store") as threads:
        list(threads.map(request, names))


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
