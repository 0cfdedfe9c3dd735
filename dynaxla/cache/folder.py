"""Where the cache lives, whether that place can be trusted, and how files get there whole."""

import contextlib
import os
import secrets
import stat
from pathlib import Path

from dynaxla import options

TEMPORARY_SUFFIX = ".dxla-tmp"


class Untrusted(OSError):
    """Another user could have put native code here."""


def location() -> Path:
    """Raises an OSError if there is no such place, as under the home of an unknown user."""
    given = options.from_variable("DYNAXLA_CACHE_DIR")
    try:
        return Path(options.parse_folder(given or _default_location())).absolute()
    except (RuntimeError, ValueError) as expected:
        if given:
            raise OSError(f"DYNAXLA_CACHE_DIR must be {expected}, not {given!r}") from None
        raise OSError("this user has no home folder; set DYNAXLA_CACHE_DIR") from None


def _default_location() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("dynaxla", appauthor=False)


def require_private(path: Path, status: os.stat_result, *, trust_own_group: bool = False) -> None:
    if not hasattr(os, "geteuid"):
        return
    if status.st_uid not in (os.geteuid(), 0):
        raise Untrusted(f"{path} belongs to another user")
    by_group = status.st_mode & stat.S_IWGRP and not (trust_own_group and _alone_in(status.st_gid))
    if by_group or status.st_mode & stat.S_IWOTH:
        raise Untrusted(f"other users can write to {path} (chmod go-w would mend that)")


def _alone_in(group_id: int) -> bool:
    """Many systems give each user a group of their own, and make files writable by it."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, whenever the writer is stopped."""
    temporary = path.with_name(f"{path.stem}.{secrets.token_hex(6)}{TEMPORARY_SUFFIX}")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
