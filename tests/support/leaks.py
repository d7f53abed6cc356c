"""Searches every byte of files and messages for a marker that a test has planted in the data or in a credential."""

import base64
import re
import zlib
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

MARKER = "PLANTED"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def _arrow_buffers(data):
    """Arrow writes a compressed buffer as its full length and then a zstd frame."""
    for frame in re.finditer(re.escape(ZSTD_MAGIC), data):
        length = int.from_bytes(data[frame.start() - 8 : frame.start()], "little")
        if length < 1 << 28:
            yield pa.CompressedInputStream(pa.BufferReader(data[frame.start() :]), "zstd").read(length)


def _packed_arrays(data):
    """A report holds its arrays as deflated base64."""
    for text in re.findall(rb'"packed": ?"([^"]*)"', data):
        yield zlib.decompress(base64.b64decode(text))


def unpacked(data):
    """The bytes, followed by everything that is compressed inside them."""
    if data.startswith(b"PAR1"):
        return data + str(pq.read_table(pa.BufferReader(data)).to_pydict()).encode()
    return b"\n".join([data, *_arrow_buffers(data), *_packed_arrays(data)])


def files_with(folder, text=MARKER):
    """The files in and below a folder that hold the text. The folder must not be empty."""
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    assert paths
    holding = []
    for path in paths:
        with suppress(FileNotFoundError):  # W&B may still be tidying up.
            holding += [path] * (text.encode() in unpacked(path.read_bytes()))
    return holding
