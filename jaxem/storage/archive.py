"""An .npz file of arrays with a versioned JSON header: written atomically, and read without trust."""

import json
import math
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxem.data.files import write_arrays

VERSION = 1
MAX_HEADER_BYTES = 2**26
NUMBER_KINDS = "biuf"

Arrays = dict[str, np.ndarray]


def write(path: Path, header: dict[str, Any], arrays: Arrays) -> None:
    """Afterwards `path` holds either the whole new file or whatever it held before."""
    text = np.array(json.dumps({"format": "jaxem", "version": VERSION, **header}).encode())
    if text.nbytes > MAX_HEADER_BYTES:
        raise ValueError(f"The model's description takes {text.nbytes} bytes, over the limit of {MAX_HEADER_BYTES}.")
    write_arrays(path, {"header": text, **arrays})


def read(file: IO[bytes], max_bytes: int) -> tuple[dict[str, Any], Arrays]:
    """The header and the arrays. Sizes are checked before any memory is taken for them."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            if "header" not in members:
                raise ValueError("it has no header, so jaxem.save did not write it")
            check_size(members["header"].file_size, MAX_HEADER_BYTES + 128, "its header")
            header = _parse(_read_array(archive, members.pop("header"), "S"))
            check_size(sum(member.file_size for member in members.values()), max_bytes, "its arrays (see max_bytes=)")
            return header, {name: _read_array(archive, member, NUMBER_KINDS) for name, member in members.items()}
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise ValueError(f"it is cut short, damaged or not an .npz file ({error})") from error


def check_size(stated: int, limit: int, what: str) -> None:
    if stated > limit:
        raise ValueError(f"{what} would take {stated} bytes, over the limit of {limit}")


def _parse(text: np.ndarray) -> dict[str, Any]:
    header = json.loads(text.item())
    if not isinstance(header, dict) or header.get("format") != "jaxem":
        raise ValueError("its header is not jaxem's, so jaxem.save did not write it")
    if type(version := header.get("version")) is not int or version < 1:
        raise ValueError(f"its version, {version!r}, is not a positive integer")
    if version > VERSION:
        raise ValueError(f"it has version {version}, newer than the {VERSION} that this release reads. Upgrade jaxem")
    return header


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, kinds: str) -> np.ndarray:
    # zipfile bounds what it inflates only for these two methods.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} is compressed in a way that .npz files are not")
    with archive.open(member) as stream:
        if np.lib.format.read_magic(stream) != (1, 0):
            raise ValueError(f"{member.filename} is not in version 1.0 of the .npy format")
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if dtype.kind not in kinds:
            raise ValueError(f"{member.filename} holds {dtype}, which jaxem.save does not write there")
        if (stated := math.prod(shape) * dtype.itemsize) != (held := member.file_size - stream.tell()):
            raise ValueError(f"{member.filename} states a size of {stated} bytes, but holds {held}")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False).astype(dtype.newbyteorder("="), copy=False)
