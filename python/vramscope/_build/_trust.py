"""Whether somebody else could have put a file where it is. A library runs with the job's rights."""

import contextlib
import grp
import os
import pwd
import stat
from pathlib import Path

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def _is_ours(status: os.stat_result) -> bool:
    """Whether this user or root owns it. In a user namespace root has another number, but still
    owns `/`."""
    return status.st_uid in (os.geteuid(), 0, os.stat("/").st_uid)


def is_private(status: os.stat_result) -> bool:
    """Whether nobody but this user and root can change it."""
    return _is_ours(status) and not status.st_mode & _OTHERS_WRITE


def _has_personal_group(folder: Path, status: os.stat_result) -> bool:
    """Many systems give each user a group, and let it write all that the user makes. Root's group
    does not count, since containers put their users in it."""
    with contextlib.suppress(KeyError):
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(status.st_gid)
        if group.gr_gid and group.gr_gid == user.pw_gid and group.gr_name == user.pw_name:
            # With an access list, the group's bits stand for everybody on the list.
            with contextlib.suppress(OSError):
                if "system.posix_acl_access" in os.listxattr(folder):
                    return False
            return set(group.gr_mem) <= {user.pw_name}
    return False


def _keeps_entries(folder: Path, status: os.stat_result) -> bool:
    """Whether others cannot replace what is ours in it. In a sticky folder they can only add."""
    if status.st_mode & stat.S_ISVTX or not status.st_mode & _OTHERS_WRITE:
        return True
    return not status.st_mode & stat.S_IWOTH and _has_personal_group(folder, status)


def _weak_step(path: Path) -> Path | None:
    for step in (path, *path.parents):
        status = step.lstat()
        if not _is_ours(status):
            return step
        if stat.S_ISLNK(status.st_mode):
            if weak := _weak_step(step.parent.resolve() / step.readlink()):
                return weak
        elif not _keeps_entries(step, status):
            return step
    return None


def weak_point(folder: Path) -> Path | None:
    """The folder or link, on the way to this absolute path, that other users can change.

    Raises `OSError` if the path leads nowhere.
    """
    return _weak_step(folder) if is_private(folder.stat()) else folder


def is_as_safe_as(status: os.stat_result, model: Path) -> bool:
    """Whether it lets nobody write that `model` does not."""
    other = model.stat()
    if status.st_mode & stat.S_IWGRP and status.st_gid != other.st_gid:
        return False
    return not status.st_mode & _OTHERS_WRITE & ~other.st_mode
