"""A bundle's folder: written whole or not at all, and checked before anything in it is used."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from dynaxla import bounded_json, options
from dynaxla.bundles.errors import BundleError
from dynaxla.bundles.expressions import encode_floats, holds_encoded_floats

FORMAT = "dynaxla-bundle"
VERSION = 2
"""Version 2 added floats that are not finite. A bundle without any is written as version 1."""
SIGNATURE = "signature.json"
WEIGHTS = "weights.safetensors"
_OUR_FILES = re.compile(r"signature\.json|weights\.safetensors|program-\d+\.mlirbc")

Signature = dict[str, Any]
Contents = tuple[Signature, dict[str, bytes], dict[str, torch.Tensor]]


def program_file(number: int) -> str:
    return f"program-{number}.mlirbc"


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _own_digest(document: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in document.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _fill(folder: Path, contents: Contents) -> None:
    signature, programs, weights = contents
    for name, program in programs.items():
        (folder / name).write_bytes(program)
    safetensors.torch.save_file(weights, folder / WEIGHTS)
    files = {name: _file_digest(folder / name) for name in (WEIGHTS, *programs)}
    version = 2 if holds_encoded_floats(signature) else 1
    document = {"format": FORMAT, "version": version, **signature, "files": files}
    document["sha256"] = _own_digest(document)
    (folder / SIGNATURE).write_text(json.dumps(document, indent=1, allow_nan=False) + "\n")
    # safetensors makes its file readable by the owner alone.
    shutil.copymode(folder / SIGNATURE, folder / WEIGHTS)
    for path in (*folder.iterdir(), folder):
        _flush(path)


def _check_replaceable(folder: Path) -> None:
    if not folder.is_dir():
        raise BundleError(f"{folder} is a file; a bundle is a folder, and replaces only a bundle")
    names = sorted(path.name for path in folder.iterdir())
    try:
        ours = bounded_json.loads((folder / SIGNATURE).read_bytes())["format"] == FORMAT
    except (OSError, ValueError, LookupError, TypeError):
        ours = False
    if foreign := [name for name in names if not (ours and _OUR_FILES.fullmatch(name))]:
        raise BundleError(
            f"{folder} holds {foreign[0]}, which saving would delete; "
            "give a new or empty folder, or one that holds only a bundle"
        )


def _folder(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(options.parse_folder(path))
    except ValueError as expected:
        raise BundleError(f"a bundle needs {expected}, not {path!r}") from None


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    folder = _folder(path).resolve()
    replaces = folder.exists()
    if replaces:
        _check_replaceable(folder)
    stem = f".{folder.name}.{secrets.token_hex(4)}"
    new, old = folder.with_name(f"{stem}.partial"), folder.with_name(f"{stem}.replaced")
    new.mkdir(parents=True)
    try:
        _fill(new, contents)
        if replaces:
            folder.rename(old)
        new.rename(folder)
    except BaseException:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(new, ignore_errors=True)
        raise
    shutil.rmtree(old, ignore_errors=True)


def _damaged(folder: Path, problem: str) -> BundleError:
    return BundleError(f"the bundle {folder} is damaged: {problem}; copy or export it again")


def _read_signature(folder: Path) -> Signature:
    if not (folder / SIGNATURE).is_file():
        problem = f"it holds no {SIGNATURE}" if folder.is_dir() else "there is no such folder"
        raise BundleError(f"{folder} is not a bundle: {problem}")
    try:
        document = bounded_json.loads((folder / SIGNATURE).read_bytes())
    except ValueError as problem:
        raise _damaged(folder, f"{SIGNATURE} {problem}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise BundleError(f"{folder} is not a bundle, or is damaged: {SIGNATURE} names no {FORMAT}")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise BundleError(
            f"the bundle {folder} has format version {version}, and this dynaxla reads up to "
            f"version {VERSION}; install a newer dynaxla"
        )
    if document.get("sha256") != _own_digest(document):
        raise _damaged(folder, f"{SIGNATURE} does not match its checksum")
    if not isinstance(document.get("files"), dict) or WEIGHTS not in document["files"]:
        raise _damaged(folder, f"{SIGNATURE} does not list its files")
    # The first release wrote Python's Infinity and NaN, which its checksum covers as they are.
    return encode_floats(document)


def read(path: str | os.PathLike[str]) -> Contents:
    options.check_limits()
    folder = _folder(path)
    document = _read_signature(folder)
    for name, digest in document["files"].items():
        if not _OUR_FILES.fullmatch(name) or not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
        if _file_digest(folder / name) != digest:
            raise _damaged(folder, f"{name} does not match its checksum")
    programs = {name: (folder / name).read_bytes() for name in document["files"] if name != WEIGHTS}
    # A copy is aligned, so XLA reads it in place, and it does not depend on the file any more.
    stored = safetensors.torch.load_file(folder / WEIGHTS)
    weights = {name: tensor.clone() for name, tensor in stored.items()}
    envelope = ("format", "version", "files", "sha256")
    return {key: item for key, item in document.items() if key not in envelope}, programs, weights
