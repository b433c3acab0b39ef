"""Builds OCI images and runs a real registry, for tests and benchmarks."""

import fcntl
import gzip
import hashlib
import io
import json
import shutil
import socket
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from compression import zstd
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from agentenv.images import debian
from tools.testbed import harness

_OCI_MEDIA_TYPE_PREFIX = "application/vnd.oci.image"
_COMPRESSORS_BY_CODEC: dict[str, Any] = {
    "gzip": lambda data: gzip.compress(data, 1),
    "zstd": zstd.compress,
}


def build_debian_rootfs_tar() -> Path:
    """Return a cached tar archive of a minimal Debian root file system with BusyBox.

    The first call needs the network.
    """
    archive_path = harness.CACHE_DIRECTORY / f"debian-{debian.SUITE}.tar"
    with open(harness.CACHE_DIRECTORY / "debian.lock", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not archive_path.exists():
            partial_path = archive_path.with_name("partial.tar")
            command = ["mmdebstrap", "--quiet", "--variant=minbase", "--include=busybox-static"]
            command += [f"--keyring={debian.KEYRING_PATH}", debian.SUITE, str(partial_path)]
            subprocess.run(command, check=True)
            partial_path.rename(archive_path)
    return archive_path


def build_tar(members: Mapping[str, Any]) -> bytes:
    """Return a tar archive of `members`, which maps paths to their descriptions.

    A description is a file's bytes, None for a directory, or a dictionary of `TarInfo` attributes
    with the contents under the optional key "data".
    """
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        for name, value in members.items():
            fields = dict(value) if isinstance(value, dict) else {"data": value}
            data = fields.pop("data", b"")
            member = tarfile.TarInfo(name)
            member.size = len(data or b"")
            member.mtime = 1_000_000_000
            if data is None:
                member.type = tarfile.DIRTYPE
                member.mode = 0o755
            for field_name, field_value in fields.items():
                setattr(member, field_name, field_value)
            archive.addfile(member, io.BytesIO(data or b""))
    return output.getvalue()


def make_symlink_member(target: str) -> dict[str, object]:
    """Return the `build_tar` description of a symbolic link to `target`."""
    return {"type": tarfile.SYMTYPE, "linkname": target}


class OciLayoutWriter:
    """Writes images to a new OCI image layout in the directory `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptors_by_tag: dict[str, dict[str, Any]] = {}
        (path / "blobs/sha256").mkdir(parents=True)
        (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def write_blob(self, media_type_suffix: str, data: Any) -> dict[str, Any]:
        """Store `data`, encoded as JSON unless it is bytes, and return its descriptor."""
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        hex_digest = hashlib.sha256(data).hexdigest()
        (self.path / "blobs/sha256" / hex_digest).write_bytes(data)
        return {
            "mediaType": f"{_OCI_MEDIA_TYPE_PREFIX}.{media_type_suffix}",
            "digest": f"sha256:{hex_digest}",
            "size": len(data),
        }

    def add_image(
        self,
        tag: str,
        layers: Sequence[bytes],
        codec: str = "gzip",
        architecture: str = "amd64",
        **runtime_config: Any,
    ) -> dict[str, Any]:
        """Add an image of the tar archives `layers` as `tag`, and return its descriptor."""
        diff_ids = [f"sha256:{hashlib.sha256(layer).hexdigest()}" for layer in layers]
        platform = {"architecture": architecture, "os": "linux"}
        config = {
            **platform,
            "config": runtime_config,
            "rootfs": {"type": "layers", "diff_ids": diff_ids},
        }
        layer_descriptors = [
            self.write_blob(f"layer.v1.tar+{codec}", _COMPRESSORS_BY_CODEC[codec](layer))
            for layer in layers
        ]
        descriptor = self.add_manifest(
            tag,
            "manifest",
            config=self.write_blob("config.v1+json", config),
            layers=layer_descriptors,
        )
        return descriptor | {"platform": platform}

    def add_manifest(self, tag: str, manifest_kind: str, **fields: Any) -> dict[str, Any]:
        """Add a "manifest" or "index" with `fields` as `tag`, and return its descriptor."""
        document = {
            "schemaVersion": 2,
            "mediaType": f"{_OCI_MEDIA_TYPE_PREFIX}.{manifest_kind}.v1+json",
            **fields,
        }
        descriptor = self.write_blob(f"{manifest_kind}.v1+json", document)
        self._descriptors_by_tag[tag] = descriptor | {
            "annotations": {"org.opencontainers.image.ref.name": tag}
        }
        index = {"schemaVersion": 2, "manifests": [*self._descriptors_by_tag.values()]}
        (self.path / "index.json").write_text(json.dumps(index))
        return descriptor

    def copy_image(self, tag: str, destination: str, *skopeo_options: str) -> None:
        """Copy the image `tag` to the Skopeo `destination`, without TLS or signature checks."""
        command = ["skopeo", "copy", "--insecure-policy", "--dest-tls-verify=false", "--quiet"]
        command += [*skopeo_options, f"oci:{self.path}:{tag}", destination]
        subprocess.run(command, check=True)


class RegistryServer:
    """A running instance of Debian's `docker-registry`."""

    def __init__(self, address: str, storage_directory: Path, layout: OciLayoutWriter) -> None:
        self.address = address
        self.storage_directory = storage_directory
        self.layout = layout

    def push_image(self, name: str, layers: Sequence[bytes], **image_options: Any) -> str:
        """Build an image of `layers`, push it as `name`, and return its reference."""
        self.layout.add_image(name, layers, **image_options)
        self.layout.copy_image(name, f"docker://{self.address}/{name}")
        return f"{self.address}/{name}"

    def get_blob_path(self, digest: str) -> Path:
        """Return the file in which the registry stores the blob `digest`."""
        hex_digest = digest.partition(":")[2]
        blobs_directory = self.storage_directory / "docker/registry/v2/blobs/sha256"
        return blobs_directory / hex_digest[:2] / hex_digest / "data"

    def fetch_layer_descriptors(self, image_name: str) -> list[dict[str, Any]]:
        """Return the layer descriptors in the manifest of `image_name:latest`."""
        url = f"http://{self.address}/v2/{image_name}/manifests/latest"
        headers = {"Accept": f"{_OCI_MEDIA_TYPE_PREFIX}.manifest.v1+json"}
        return list(httpx.get(url, headers=headers).json()["layers"])


@contextmanager
def open_registry(
    host: str = "127.0.0.1", storage_directory: Path | None = None, **settings: Any
) -> Iterator[RegistryServer]:
    """Run a registry on a free port of `host`. `settings` are sections of its configuration."""
    with socket.create_server((host, 0)) as port_reservation:
        address = f"{host}:{port_reservation.getsockname()[1]}"

    def is_responding() -> bool:
        with suppress(httpx.TransportError):
            return bool(httpx.get(f"http://{address}/v2/"))
        return False

    with tempfile.TemporaryDirectory(dir=harness.CACHE_DIRECTORY) as temporary_directory:
        work_directory = Path(temporary_directory)
        storage_directory = storage_directory or work_directory / "storage"
        settings |= {"version": 0.1, "http": {"addr": address}}
        settings["storage"] = {"filesystem": {"rootdirectory": str(storage_directory)}}
        settings_path = work_directory / "settings"
        settings_path.write_text(json.dumps(settings))
        command = ["setpriv", "--pdeathsig", "KILL", shutil.which("docker-registry") or "", "serve"]
        with subprocess.Popen(
            [*command, settings_path], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            try:
                harness.wait_until(is_responding)
                layout = OciLayoutWriter(work_directory / "layout")
                yield RegistryServer(address, storage_directory, layout)
            finally:
                process.kill()
