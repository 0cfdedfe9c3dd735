"""Carry files in ``torch.compiler.save_cache_artifacts()``.

torch drops a whole archive that holds a type of artifact it does not know, and a fresh process
loads one before anything has imported dynaxla. So ours travel as AOTAutograd's type, which torch
unpacks to a folder named by the key and never reads unless that key is its own.
"""

from pathlib import Path

from torch.compiler._cache import CacheArtifactManager

_TYPE = "aot_autograd"
_PREFIX = "dynaxla-"


class _FileArtifact:
    """Reads its file only when an archive is made, so no executable stays in memory for this."""

    def __init__(self, key: str, path: Path) -> None:
        self.key = _PREFIX + key
        self.path = path

    @property
    def content(self) -> bytes:
        try:
            return self.path.read_bytes()
        except OSError:
            return b""

    @staticmethod
    def type() -> str:
        return _TYPE

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FileArtifact) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)


def offer(key: str, path: Path) -> None:
    artifact = _FileArtifact(key, path)
    if artifact not in CacheArtifactManager._seen_artifacts:
        CacheArtifactManager._seen_artifacts.add(artifact)  # type: ignore[arg-type]
        CacheArtifactManager._new_cache_artifacts[_TYPE].append(artifact)  # type: ignore[arg-type]


def torch_cache_folder() -> Path | None:
    # It imports Dynamo, which takes as long as all the rest of loading a bundle.
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    try:
        return Path(cache_dir())
    except OSError:
        return None


def delivered(key: str) -> list[Path]:
    """The files that ``load_cache_artifacts()`` has unpacked for `key`."""
    root = torch_cache_folder()
    return sorted((root / "aotautograd" / (_PREFIX + key)).glob("[!.]*")) if root else []
