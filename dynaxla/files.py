"""Files that only their owner can read or change, and that appear whole or not at all."""

import contextlib
import glob
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

TEMPORARY_SUFFIX = ".dxla-tmp"


class Untrusted(OSError):
    """Another user could have put code here."""


def require_private(path: Path, status: os.stat_result, *, trust_own_group: bool = False) -> None:
    if not hasattr(os, "geteuid"):
        return
    if status.st_uid not in (os.geteuid(), 0):
        raise Untrusted(f"{path} belongs to another user")
    if stat.S_ISLNK(status.st_mode):
        return require_private(path, path.stat(), trust_own_group=trust_own_group)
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


def system_text(path: str | Path) -> str:
    """Of a file in /proc or /sys; empty where the system has none, or hides it."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def create_private(path: Path) -> IO[bytes]:
    """Open for writing. If the file is new, only its owner can read it."""
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def write_atomically(path: Path, data: bytes) -> None:
    """For a folder of ours, where pruning removes what a killed writer leaves."""
    temporary = path.with_name(f"{path.stem}.{secrets.token_hex(6)}{TEMPORARY_SUFFIX}")
    try:
        with create_private(temporary) as file:
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def _sync(path: Path) -> None:
    if not path.is_dir():
        # Windows syncs only a file that is open for writing.
        with open(path, "r+b") as file:
            return os.fsync(file.fileno())
    for child in path.iterdir():
        _sync(child)
    # Windows cannot open a folder, and some file systems cannot sync one.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield where to make a file or a folder, which then takes the place of `path`.

    A killed writer leaves a hidden folder, which the next one that succeeds removes.
    """
    from filelock import FileLock

    prefix = f".{path.name[:48]}."
    scratch = Path(tempfile.mkdtemp(TEMPORARY_SUFFIX, prefix, path.parent))
    new, old = scratch / "new.partial", scratch / "old"
    try:
        with FileLock(scratch / "lock"):
            yield new
            _sync(new)
            if new.is_dir():
                if path.is_dir():
                    shutil.copymode(path, new)
                    path.rename(old)
                new.rename(path)
            else:
                new.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(scratch, ignore_errors=True)
    for left in path.parent.glob(f"{glob.escape(prefix)}????????{TEMPORARY_SUFFIX}"):
        with contextlib.suppress(OSError):
            require_private(left, left.lstat())
            with FileLock(left / "lock", timeout=0):  # Raises if its writer is alive.
                pass
            shutil.rmtree(left)
