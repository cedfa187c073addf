"""Find and open a corpus's files: the one place that knows local paths from URLs."""

import bz2
import glob
import gzip
import lzma
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from pplflow.config.corpus import fixed_prefix, without_credentials
from pplflow.config.errors import InputError
from pplflow.config.locations import is_url

_NEVER_DATA = {"_SUCCESS", "__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "pplflow-store"}
_NEVER_DATA |= {"_metadata", "_common_metadata"}  # beside the Parquet files of Spark and Dask
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "Last-Modified", "created")


@dataclass(frozen=True, slots=True)
class File:
    path: str  # as its file system knows it
    name: str  # relative to the corpus's folder, so it survives a move
    where: str  # for messages
    version: str | None  # changes whenever the content does
    filesystem: Any = None  # fsspec's, for a URL


def list_files(location: str) -> list[File]:
    """The files that a path, folder, glob or URL stands for, in order of name."""
    shown = without_credentials(location)
    with reading(shown):
        files = list(_remote_files(location) if is_url(location) else _local_files(location))
    if not files:
        raise InputError(f"{shown}: no such file, and no file matches it; check the corpus's path")
    return sorted({file.path: file for file in files}.values(), key=lambda file: file.name)


@contextmanager
def open_file(file: File, *, seekable: bool = False) -> Iterator[IO[bytes]]:
    """Open a file for reading, decompressed if its name says so."""
    with reading(file.where), ExitStack() as stack:
        if file.filesystem is None:
            stream = stack.enter_context(Path(file.path).open("rb"))
        else:
            # One plain request also suits web servers that cannot serve ranges.
            options = {"block_size": 0} if _is_web(file.path) and not seekable else {}
            stream = stack.enter_context(file.filesystem.open(file.path, "rb", **options))
        decompress = DECOMPRESSORS.get(PurePosixPath(file.name).suffix.lower())
        yield stack.enter_context(decompress(stream)) if decompress else stream


@contextmanager
def reading(where: str) -> Iterator[None]:
    """Turn whatever a file system, codec or loader raises into one line that names the source."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # these libraries share no base class
        if isinstance(error, OSError) and error.strerror:
            reason = error.strerror
        elif isinstance(error, FileNotFoundError):
            reason = f"not found: {error}"
        else:
            reason = str(error) or type(error).__name__
        reason = without_credentials(" ".join(reason.split()))[:400]
        raise InputError(f"{where}: cannot be read: {reason}") from None


def _open_zstd(stream: IO[bytes]) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(pa.PythonFile(stream, mode="r"), "zstd")


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def _local_files(location: str) -> Iterator[File]:
    fixed, is_pattern = (location, False) if os.path.lexists(location) else fixed_prefix(location)
    if not is_pattern:
        matches = [Path(fixed)] if os.path.lexists(fixed) else []
        root = Path(fixed) if Path(fixed).is_dir() else Path(fixed).parent
    else:
        root = Path(fixed + "_").parent
        found = map(Path, sorted(glob.glob(location, recursive=True)))  # noqa: PTH207
        matches = [path for path in found if _NEVER_DATA.isdisjoint(path.parts[len(root.parts) :])]
        looped = {each for each in {path.parent for path in matches} if _loops(each, root)}
        matches = [path for path in matches if path.parent not in looped]
    for match in matches:
        # `**` lists what its folders hold by itself.
        if match.is_dir() and "**" in Path(location).parts[len(root.parts) :]:
            continue
        for path in _walk(match, frozenset()):
            with reading(str(path)):
                status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"{path}: a corpus is read twice, so save this stream to a file")
            version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            name = os.fsencode(path.relative_to(root).as_posix()).decode(errors="backslashreplace")
            yield File(str(path.absolute()), name, str(path), str(version))


def _loops(folder: Path, root: Path) -> bool:
    """Whether a glob came here by a link that leads back up."""
    way = [each.resolve() for each in (folder, *folder.parents) if each.is_relative_to(root)]
    return len(set(way)) < len(way)


def _walk(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:  # a link may lead back up
        for child in path.iterdir():
            if _may_be_data(child.name):
                yield from _walk(child, above | {real})


def _remote_files(url: str) -> Iterator[File]:
    import fsspec

    filesystem, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
    if _is_web(path):
        where = without_credentials(url)
        yield File(
            path, PurePosixPath(where).name, where, _version(filesystem.info(path)), filesystem
        )
        return
    filesystem.invalidate_cache()
    fixed, is_pattern = fixed_prefix(path)
    if filesystem.isfile(path):
        root, found = path.rpartition("/")[0], {path: filesystem.info(path)}
    elif is_pattern:
        root, found = fixed.rpartition("/")[0], filesystem.glob(path, detail=True)
        for folder in [name for name, info in found.items() if info["type"] == "directory"]:
            found |= {} if "**" in path else filesystem.find(folder, detail=True)
    else:
        root, found = path.rstrip("/"), filesystem.find(path, detail=True)
    for each, info in found.items():
        name = each.removeprefix(root).lstrip("/")
        is_file = info["type"] == "file" and not each.endswith("/")
        if is_file and (each == path or all(map(_may_be_data, name.split("/")))):
            where = without_credentials(filesystem.unstrip_protocol(each))
            yield File(each, name, where, _version(info), filesystem)


def _version(info: dict[str, Any]) -> str | None:
    marks = [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
    return str((info.get("size"), *marks)) if marks else None


def _is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def _may_be_data(name: str) -> bool:
    return not name.startswith(".") and name not in _NEVER_DATA
