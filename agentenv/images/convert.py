"""Converts the tar layers of an OCI image to block layers.

The result is cached for each prefix of the image's tar layers, so images with a common base share
block layers.
"""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import IO, Annotated

import trio
from attrs import frozen

from agentenv.concurrency import open_task_group, run_in_thread
from agentenv.errors import ImageError, StorageError
from agentenv.images import manifests
from agentenv.images.manifests import ImageSource, OciDescriptor
from agentenv.linux import process, pyinstaller
from agentenv.storage.block import fuse
from agentenv.storage.block.disk import WritableDisk
from agentenv.storage.database.build_cache import BuildCache, compute_cache_key
from agentenv.storage.formats.manifest import MAX_DISK_MB, MIB
from agentenv.storage.layers.references import LayerReferences
from agentenv.validation import json_key

EMPTY_DISK_MB = 1024
EMPTY_DISK_MKE2FS_OPTIONS = "-T", "default", "-J", "size=64"

_MAX_CONCURRENT_DOWNLOADS = 3
_UNPACK_ARGV = [
    *"setpriv --pdeathsig KILL".split(),
    *pyinstaller.build_module_command("agentenv.images.unpack"),
]


@frozen
class UnpackedRootFs:
    """The ext4 file system that results from unpacking a sequence of tar layers."""

    layers: Annotated[tuple[str, ...], json_key("layers")]
    size_mb: Annotated[int, json_key("size_mb")] = EMPTY_DISK_MB
    unpacked_bytes: Annotated[int, json_key("unpacked")] = 0
    """The total size of the tar layers' contents, which counts against `images.max_size_mb`."""


@frozen
class ImageConverter:
    """Downloads tar layers from `source` and unpacks each into a block layer."""

    source: ImageSource
    cache: BuildCache
    references: LayerReferences
    max_size_bytes: int
    log: Callable[[str], None]

    async def convert_layers(
        self, empty_layer_name: str, blobs: list[OciDescriptor], diff_ids: tuple[str, ...]
    ) -> UnpackedRootFs:
        """Unpack `blobs` in order onto the empty file system in the layer `empty_layer_name`.

        `diff_ids` are the digests of the uncompressed blobs. Later blobs are downloaded while
        earlier ones are unpacked. Raises `ImageError` if the image is corrupt or too large.
        """
        if len(blobs) != len(diff_ids):
            raise ImageError(
                f"the manifest lists {len(blobs)} layers, but the image configuration lists "
                f"{len(diff_ids)}"
            )
        cache_keys = [
            compute_cache_key("tree", diff_ids[: index + 1]) for index in range(len(blobs))
        ]
        rootfs = UnpackedRootFs((empty_layer_name,))
        cached_layer_count = 0
        for layer_count, cache_key in enumerate(cache_keys, 1):
            if cached_rootfs := self.cache.get(cache_key, UnpackedRootFs, self.references):
                rootfs = cached_rootfs
                cached_layer_count = layer_count
        if cached_layer_count:
            self.log(f"{cached_layer_count} of {len(blobs)} layers are cached")
        download_bytes = sum(blob.size for blob in blobs[cached_layer_count:])
        if download_bytes > await self._get_remaining_unpack_quota(rootfs):
            raise ImageError(
                f"the download of {download_bytes} bytes is larger than images.max_size_mb, or "
                "half of the free disk space"
            )
        limiter = trio.CapacityLimiter(_MAX_CONCURRENT_DOWNLOADS)
        with ExitStack() as exit_stack:
            async with open_task_group() as nursery:
                downloads = []
                for index in range(cached_layer_count, len(blobs)):
                    file = exit_stack.enter_context(
                        tempfile.TemporaryFile(dir=self.cache.store.directory)
                    )
                    downloaded = trio.Event()
                    downloads.append((index, file, downloaded))
                    await nursery.start(
                        self._download_blob, blobs[index], file, limiter, downloaded
                    )
                for index, file, downloaded in downloads:
                    self.log(f"Layer {index + 1} of {len(blobs)}: {blobs[index].size / 1e6:.1f} MB")
                    unpack_layer = partial(
                        self._unpack_layer, rootfs, file, downloaded, diff_ids[index]
                    )
                    rootfs = await self.cache.get_or_create(
                        cache_keys[index], UnpackedRootFs, self.references, unpack_layer
                    )
                # A download may still be running if a concurrent pull converted its layer.
                nursery.cancel_scope.cancel()
        return rootfs

    async def _get_remaining_unpack_quota(self, rootfs: UnpackedRootFs) -> int:
        """Return how many more bytes may be unpacked onto `rootfs`."""
        disk_usage = await run_in_thread(shutil.disk_usage, self.cache.store.directory)
        return min(self.max_size_bytes - rootfs.unpacked_bytes, disk_usage.free // 2)

    async def _download_blob(
        self,
        blob: OciDescriptor,
        file: IO[bytes],
        limiter: trio.CapacityLimiter,
        downloaded: trio.Event,
        task_status: trio.TaskStatus[None],
    ) -> None:
        def download_and_verify_blob() -> None:
            self.source.copy_blob(blob, file)
            if manifests.compute_file_digest(file) != blob.digest:
                raise ImageError(f"a layer does not match its digest {blob.digest}")
            file.seek(0)

        task_status.started()
        await trio.to_thread.run_sync(download_and_verify_blob, limiter=limiter)
        downloaded.set()

    async def _unpack_layer(
        self, rootfs: UnpackedRootFs, file: IO[bytes], downloaded: trio.Event, diff_id: str
    ) -> UnpackedRootFs:
        await downloaded.wait()
        store = self.cache.store
        available_bytes = await self._get_remaining_unpack_quota(rootfs)
        with store.reference_layers() as disk_references:
            stack = store.get_stack(rootfs.layers, MAX_DISK_MB * MIB)
            disk = WritableDisk(store, stack, disk_references)
            async with fuse.serve_device(disk) as export:
                # If the host's disk is full, a failure frees the space that this layer uses.
                export.retries_resource_errors = False
                with disk.defer_flushes():  # The layer is synced once, when it is complete.
                    argv = [*_UNPACK_ARGV, export.shared_file.path, str(available_bytes)]
                    digest, unpacked_bytes, size_bytes = await _run_unpacker(argv, file)
            if export.last_error_message:
                raise StorageError(f"a layer could not be stored: {export.last_error_message}")
            if digest != diff_id:
                raise ImageError(f"a layer does not match its digest {diff_id}")
            layers = await disk.seal()
            self.references.add(layers)
        await run_in_thread(file.truncate, 0)
        return UnpackedRootFs(
            layers, int(size_bytes) // MIB, rootfs.unpacked_bytes + int(unpacked_bytes)
        )


async def _run_unpacker(argv: list[str], layer_file: IO[bytes]) -> list[str]:
    """Run `agentenv.images.unpack` on `layer_file`, and return the fields that it prints."""
    async with process.spawn_process(
        argv, stdin=layer_file, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as child:
        # The output fits in the pipe's buffer, so waiting before reading cannot deadlock.
        exit_status = await child.reap()
        assert child.stdout
        output = child.stdout.read().decode(errors="replace").strip()
    if exit_status:
        raise ImageError(f"a layer cannot be unpacked: {output}")
    return output.split()
