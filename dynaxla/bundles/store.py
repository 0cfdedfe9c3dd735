"""A bundle's folder: written whole or not at all, and checked before anything in it is used."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch

from dynaxla import bounded_json, files, options
from dynaxla.bundles.errors import BundleError
from dynaxla.bundles.expressions import encode_floats

FORMAT = "dynaxla-bundle"
VERSION = 3
"""Version 2 added floats that are not finite, and version 3 the graph."""
SIGNATURE = "signature.json"
WEIGHTS = "weights.safetensors"
GRAPH = "graph.json"
_OUR_FILES = re.compile(r"(signature|graph)\.json|weights\.safetensors|program-\d+\.mlirbc")
MAX_SIGNATURE_MIB, MAX_PROGRAM_MIB = 256, 2048

Signature = dict[str, Any]
Contents = tuple[Signature, dict[str, bytes], dict[str, torch.Tensor]]


class _Program(msgspec.Struct):
    file: str
    buckets: dict[str, int]
    sizes: list[str]
    checks: list[dict[str, str]]


class _Graph(msgspec.Struct):
    file: str
    inputs: list[dict[str, Any]]
    written: list[int | None]
    symbols: dict[str, str]
    packed_for: str


class _Outline(msgspec.Struct):
    """The fields that a call reads. docs/export.md describes them."""

    version: int
    files: dict[str, str]
    name: str
    positional: list[list[Any]]
    keywords: list[list[Any]]
    returns: int | dict[str, list[Any]]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    writes: list[dict[str, Any]]
    operands: list[dict[str, Any]]
    sizes: dict[str, dict[str, Any]]
    conditions: list[Any]
    programs: list[_Program]
    graph: _Graph | None = None


def program_file(number: int) -> str:
    return f"program-{number}.mlirbc"


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _own_digest(document: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in document.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _fill(folder: Path, contents: Contents) -> None:
    signature, programs, weights = contents
    folder.mkdir()
    for name, program in programs.items():
        (folder / name).write_bytes(program)
    safetensors.torch.save_file(weights, folder / WEIGHTS)
    digests = {name: _file_digest(folder / name) for name in (WEIGHTS, *programs)}
    document = {"format": FORMAT, "version": VERSION, **signature, "files": digests}
    document["sha256"] = _own_digest(document)
    (folder / SIGNATURE).write_text(json.dumps(document, indent=1, allow_nan=False) + "\n")
    # safetensors makes its file readable by the owner alone.
    shutil.copymode(folder / SIGNATURE, folder / WEIGHTS)
    # Check the limits of `load` now, so that an unloadable bundle never replaces a good one.
    for name in (SIGNATURE, *programs):
        if problem := _too_large(folder / name):
            raise BundleError(f"the bundle cannot be saved: {problem}")


def _too_large(path: Path) -> str:
    limit = MAX_SIGNATURE_MIB if path.suffix == ".json" else MAX_PROGRAM_MIB
    fits = path.stat().st_size <= limit << 20
    return "" if fits else f"{path.name} is larger than the limit of {limit} MiB"


def _document(folder: Path) -> Any:
    return bounded_json.read(folder / SIGNATURE, FORMAT, MAX_SIGNATURE_MIB)


def _check_replaceable(folder: Path) -> None:
    if not folder.is_dir():
        raise BundleError(f"{folder} is a file; a bundle is a folder, and replaces only a bundle")
    names = sorted(path.name for path in folder.iterdir())
    try:
        ours = (folder / SIGNATURE).is_file() and _document(folder)["format"] == FORMAT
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
    if folder.exists():
        _check_replaceable(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(folder) as new:
        _fill(new, contents)


def _damaged(folder: Path, problem: str) -> BundleError:
    return BundleError(f"the bundle {folder} is damaged: {problem}; copy or export it again")


def _read_signature(folder: Path) -> Signature:
    if not (folder / SIGNATURE).is_file():
        problem = f"it holds no {SIGNATURE}" if folder.is_dir() else "there is no such folder"
        raise BundleError(f"{folder} is not a bundle: {problem}")
    try:
        document = _document(folder)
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
    try:
        outline = msgspec.convert(document, _Outline)
    except msgspec.ValidationError as problem:
        raise _damaged(folder, f"{SIGNATURE} is malformed ({problem})") from None
    listed = {WEIGHTS, *(each.file for each in (*outline.programs, outline.graph) if each)}
    if not outline.programs or listed != {*outline.files}:
        raise _damaged(folder, f"{SIGNATURE} does not list its files")
    # Version 1 may hold Python's Infinity and NaN, which its checksum covers as they are.
    return encode_floats(document)


def read(path: str | os.PathLike[str]) -> Contents:
    options.check_limits()
    folder = _folder(path)
    document = _read_signature(folder)
    digests = document["files"]
    for name in digests:
        if not _OUR_FILES.fullmatch(name) or not (folder / name).is_file():
            raise _damaged(folder, f"{name[:100]} is missing")
        if name != WEIGHTS and (problem := _too_large(folder / name)):
            raise _damaged(folder, problem)
    try:
        # This only maps the file, and refuses one whose size is not what its header says.
        stored = safetensors.torch.load_file(folder / WEIGHTS)
    except (safetensors.SafetensorError, RuntimeError, ValueError) as error:
        raise _damaged(folder, f"{WEIGHTS} cannot be read ({error})") from None
    with ThreadPoolExecutor(1) as beside:
        found = beside.map(_file_digest, [folder / name for name in digests])
        # A copy is aligned, so XLA reads it in place, and it does not depend on the file any more.
        weights = {name: tensor.clone() for name, tensor in stored.items()}
        for (name, digest), actual in zip(digests.items(), found, strict=True):
            if actual != digest:
                raise _damaged(folder, f"{name} does not match its checksum")
    for spec in document["operands"] + document["writes"]:
        if "weight" in spec and str(spec["weight"]) not in stored:
            raise _damaged(folder, f"{WEIGHTS} lacks {spec['weight']}")
    programs = {name: (folder / name).read_bytes() for name in digests if name != WEIGHTS}
    envelope = ("format", "version", "files", "sha256")
    return {key: item for key, item in document.items() if key not in envelope}, programs, weights
