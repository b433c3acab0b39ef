"""User and group lookup in the image's /etc/passwd and /etc/group.

The files are parsed directly on every call, because the image may have no C library, or one that is
not glibc.
"""

import os
from typing import NamedTuple

from agentenv.guest import protocol
from agentenv.guest.calls import CallError, IncomingCall


def _read_rows(path: str, column_count: int) -> list[list[str]]:
    try:
        with open(path, "rb") as file:
            text = os.fsdecode(file.read())
    except FileNotFoundError:
        return []
    return [row for line in text.split("\n") if len(row := line.split(":")) == column_count]


def _read_passwd_rows() -> list[list[str]]:
    """Return rows of name, password, UID, GID, comment, home directory and shell."""
    return _read_rows("/etc/passwd", column_count=7)


def _read_group_rows() -> list[list[str]]:
    """Return rows of name, password, GID and members."""
    return _read_rows("/etc/group", column_count=4)


class UserAccount(NamedTuple):
    """The identity under which a request runs."""

    name: str
    uid: int
    gid: int
    home_directory: str

    def read_group_ids(self) -> list[int]:
        """Return the primary GID, followed by the GIDs of the groups that list this user."""
        rows = _read_group_rows()
        return [self.gid, *(int(row[2]) for row in rows if self.name in row[3].split(","))]

    def resolve_path(self, path: str) -> str:
        """Make `path` absolute. As in E2B, a relative path starts at the user's home directory."""
        if path == "~" or path.startswith("~/"):
            path = "." + path[1:]
        elif path.startswith("~"):
            raise CallError(
                "invalid_argument", f"cannot expand another user's home directory in path '{path}'"
            )
        return "/" + os.path.normpath(os.path.join(self.home_directory, path)).lstrip("/")


class OwnerNames:
    """Maps UIDs and GIDs to the names that they had when the instance was created."""

    def __init__(self) -> None:
        # The rows are reversed so that the first row with an ID takes precedence.
        self._user_names_by_uid = {row[2]: row[0] for row in reversed(_read_passwd_rows())}
        self._group_names_by_gid = {row[2]: row[0] for row in reversed(_read_group_rows())}

    def get_user_and_group(self, uid: int, gid: int) -> tuple[str, str]:
        """Return the names of `uid` and `gid`. An ID without a name is returned in decimal."""
        user_name = self._user_names_by_uid.get(str(uid), str(uid))
        group_name = self._group_names_by_gid.get(str(gid), str(gid))
        return user_name, group_name


def find_user(user_spec: str) -> UserAccount:
    """Resolve Docker's `USER[:GROUP]` syntax, in which each part is a name or a numeric ID.

    Raises:
        CallError: The user or the group does not exist (`unauthenticated`).
    """
    name_or_uid, _, group = user_spec.partition(":")
    user = _find_account(name_or_uid)
    if not group:
        return user
    gids_by_name = {row[0]: row[2] for row in reversed(_read_group_rows())}
    gid = gids_by_name.get(group, "0" if group == "root" else group)
    if not gid.isdecimal():
        raise CallError("unauthenticated", f"invalid group: '{group}'")
    return user._replace(gid=int(gid))


def _find_account(name_or_uid: str) -> UserAccount:
    rows = _read_passwd_rows()
    for column in 0, 2:  # A matching name takes precedence over a matching UID.
        for row in rows:
            if row[column] == name_or_uid:
                return UserAccount(row[0], int(row[2]), int(row[3]), row[5])
    if name_or_uid in ("root", "0"):
        return UserAccount("root", 0, 0, "/root")
    if name_or_uid.isdecimal() and len(name_or_uid) < 10:
        return UserAccount(name_or_uid, int(name_or_uid), 0, "/")
    raise CallError("unauthenticated", f"invalid username: '{name_or_uid}'")


def resolve_user(call: IncomingCall, request: protocol.ResolveUser) -> None:
    """Finish `call` with the UID, GID and home directory of `request.user`."""
    user = find_user(request.user)
    call.finish(protocol.UserInfo(user.uid, user.gid, user.home_directory))
