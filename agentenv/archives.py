"""Strict header parsing for untrusted tar archives."""

import tarfile
from typing import Self


class StrictTarInfo(tarfile.TarInfo):
    """A `tarinfo` class for `tarfile.open` that raises `tarfile.ReadError` for a corrupt header.

    By default, `tarfile` treats any unreadable header after the first as the end of the archive.
    As in Docker, the end-of-archive marker may be absent after a complete member.
    """

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EmptyHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            # The marker is two zero blocks. One zero block followed by data is a zeroed header.
            if not any(archive.fileobj.read(tarfile.BLOCKSIZE)):
                raise
            cause = "data follows a zeroed header"
        except tarfile.HeaderError as error:
            cause = str(error)
        raise tarfile.ReadError(f"not a valid tar archive: {cause}")
