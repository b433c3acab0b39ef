"""Builds a layer that contains an ext4 file system from a directory."""

import os
from collections.abc import Iterator
from pathlib import Path

from agentenv.concurrency import run_in_thread
from agentenv.images.host_commands import run_host_command
from agentenv.linux.files import iterate_data_ranges
from agentenv.storage.layers.layer import Layer, WriteBatch, write_layer

_CHUNK_BYTES = 1 << 20


async def build_ext4_layer(
    source_directory: Path, layer: Layer, size_bytes: int, *mke2fs_options: str
) -> None:
    """Write an ext4 file system of `size_bytes` with the files of `source_directory` to `layer`.

    A temporary image file is created next to `source_directory`.
    """
    image_path = source_directory.with_suffix(".ext4")
    # A new image file is sparse and reads as zeros, so neither mke2fs nor the kernel must zero it.
    mke2fs_options += "-E", "assume_storage_prezeroed=1", "-m", "0", "-b", "4096", "-I", "256"
    await run_host_command(
        "mke2fs",
        "-q",
        "-t",
        "ext4",
        *mke2fs_options,
        "-d",
        source_directory,
        image_path,
        f"{size_bytes >> 10}k",
    )
    await run_in_thread(import_file, image_path, layer)
    await run_in_thread(image_path.unlink)


def import_file(path: Path, layer: Layer) -> None:
    """Copy the file at `path` to `layer`, skipping its holes. This function blocks."""

    def iterate_batches(fd: int) -> Iterator[WriteBatch]:
        for start, end in iterate_data_ranges(fd):
            for offset in range(start, end, _CHUNK_BYTES):
                data = os.pread(fd, min(_CHUNK_BYTES, end - offset), offset)
                yield WriteBatch.from_bytes(offset, data)

    with path.open("rb") as file:
        write_layer(layer, path.stat().st_size, iterate_batches(file.fileno()))
