"""Where the cache lives."""

from pathlib import Path

from dynaxla import options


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
