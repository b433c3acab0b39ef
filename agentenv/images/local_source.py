"""Reads images from local files: an OCI layout (a directory or a tar) or a Docker archive."""

import json
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from agentenv.archives import StrictTarInfo
from agentenv.errors import ImageError
from agentenv.images import manifests
from agentenv.images.manifests import OciDescriptor, OciManifest
from agentenv.images.reference import ImageReference
from agentenv.storage.retry import check_cancelled

_NAME_ANNOTATIONS = "org.opencontainers.image.ref.name", "io.containerd.image.name"
_MAX_IMAGES_IN_ERROR = 20
_CHUNK_BYTES = 1 << 20


class _MissingMemberError(ImageError):
    """The layout or archive does not contain a requested file."""


def _is_same_reference(name: str, requested_name: str) -> bool:
    if name == requested_name:
        return True
    with suppress(ImageError):
        return ImageReference.from_string(name) == ImageReference.from_string(requested_name)
    return False


class LocalImageSource:
    """An `ImageSource` for the OCI layout or `docker save` archive at `path`.

    `image_name` selects one of its images, and may be empty if there is only one.
    """

    def __init__(self, path: Path, image_name: str) -> None:
        self._path = path
        self._image_name = image_name
        self._documents_by_digest: dict[str, bytes] = {}
        self._paths_by_digest: dict[str, str] = {}

    @contextmanager
    def _open_member(self, member_path: str) -> Iterator[IO[bytes]]:
        try:
            with ExitStack() as exit_stack:
                file: IO[bytes] | None
                if self._path.is_dir():
                    file_path = self._path / member_path
                    file = file_path.open("rb") if file_path.is_file() else None
                else:
                    archive = exit_stack.enter_context(
                        tarfile.open(self._path, tarinfo=StrictTarInfo)
                    )
                    matching_members = (
                        member
                        for member in archive
                        if member.name.removeprefix("./") == member_path
                    )
                    file = next(map(archive.extractfile, matching_members), None)
                if file is None:
                    raise _MissingMemberError(
                        "the source is not an OCI layout or a Docker archive, or has no file "
                        f"{member_path!r:.100}"
                    )
                yield exit_stack.enter_context(file)
        except (OSError, tarfile.TarError, EOFError, KeyError, zlib.error) as error:
            raise ImageError(f"the layout or archive cannot be read: {error}") from None

    def _read_document(self, member_path: str) -> bytes:
        with self._open_member(member_path) as file:
            return file.read(manifests.MAX_DOCUMENT_BYTES)

    def _find_image_index(self, names_per_image: list[list[str]]) -> int:
        if not self._image_name and len(names_per_image) == 1:
            return 0
        if self._image_name:
            for index, names in enumerate(names_per_image):
                if any(_is_same_reference(name, self._image_name) for name in names):
                    return index
        available_names = ", ".join(
            name for names in names_per_image[:_MAX_IMAGES_IN_ERROR] for name in names
        )
        raise ImageError(
            f"append :NAME to select an image; available names: {available_names or 'none'}"
        )

    def resolve_digest(self) -> str:
        try:
            index_data = self._read_document("index.json")
        except _MissingMemberError:
            return self._synthesize_manifest()
        images = manifests.parse_document(index_data, OciManifest, "the image index").manifests
        names_per_image = [
            [image.annotations[key] for key in _NAME_ANNOTATIONS if key in image.annotations]
            for image in images
        ]
        distinct_digest_count = len({image.digest for image in images})
        if distinct_digest_count > 1 and not any(names_per_image):
            # The index is one multi-platform image, with a manifest for each platform.
            return self._store_document(index_data)
        if distinct_digest_count == 1 and not self._image_name:
            return images[0].digest
        return images[self._find_image_index(names_per_image)].digest

    def _store_document(self, document: bytes) -> str:
        digest = manifests.compute_digest(document)
        self._documents_by_digest[digest] = document
        return digest

    def _synthesize_manifest(self) -> str:
        """Build an OCI manifest for a legacy Docker archive, and return its digest.

        Such an archive has no OCI manifest, and identifies its files by path instead of by digest.
        """
        images = manifests.parse_json(self._read_document("manifest.json"), "manifest.json", list)
        try:
            tags_per_image = [list(image.get("RepoTags", [])) for image in images]
            image = images[self._find_image_index(tags_per_image)]
            member_paths = [image["Config"], *image["Layers"][: manifests.MAX_LAYERS + 1]]
            config, *layers = map(self._build_descriptor, member_paths)
        except KeyError, TypeError, AttributeError, ValueError:
            raise ImageError("manifest.json is not a valid Docker archive manifest") from None
        return self._store_document(json.dumps({"config": config, "layers": layers}).encode())

    def _build_descriptor(self, member_path: str) -> dict[str, object]:
        if Path(member_path).is_absolute() or ".." in Path(member_path).parts:
            raise ValueError(f"member_path={member_path!r:.100} is outside the archive")
        with self._open_member(member_path) as file:
            digest = manifests.compute_file_digest(file)
            self._paths_by_digest[digest] = member_path
            return {"digest": digest, "size": file.tell()}

    def _get_blob_path(self, digest: str) -> str:
        return self._paths_by_digest.get(digest) or f"blobs/{digest.replace(':', '/')}"

    def read_manifest(self, digest: str) -> bytes:
        if document := self._documents_by_digest.get(digest):
            return document
        return self._read_document(self._get_blob_path(digest))

    def copy_blob(self, blob: OciDescriptor, file: IO[bytes]) -> None:
        with self._open_member(self._get_blob_path(blob.digest)) as source_file:
            while chunk := source_file.read(min(_CHUNK_BYTES, blob.size - file.tell())):
                check_cancelled()
                file.write(chunk)
