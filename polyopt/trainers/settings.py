"""A trainer's settings, read one key at a time, with errors that name the file and the key."""

import contextlib
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from polyopt.errors import CheckpointError
from polyopt.frameworks.load_options import ReadContext
from polyopt.options import UnfitError, conform, describe

REQUIRED: Any = object()  # the default of a key that must be there


class SettingsFile(NamedTuple):
    name: str
    values: Mapping[Any, Any]


def _as_numbers(value: Any) -> Any:
    """YAML 1.1 reads 1e-8 and 3E-3 as text."""
    if isinstance(value, list | tuple) and all(isinstance(x, str | int | float) for x in value):
        return [_as_numbers(each) for each in value]
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


class Settings:
    """One section of a configuration. Where several files have a key, the first one's wins."""

    def __init__(self, *files: SettingsFile, prefix: str = "") -> None:
        self._files, self._prefix = files, prefix

    @classmethod
    def of(cls, name: object, values: Mapping[Any, Any] | None) -> "Settings":
        return cls(SettingsFile(str(name), values or {}))

    def __bool__(self) -> bool:
        return any(each.values for each in self._files)

    def __contains__(self, key: str) -> bool:
        return self.raw(key) is not None

    @property
    def listed(self) -> set[Any]:
        """The keys, with those whose value is null."""
        return {key for each in self._files for key in each.values}

    def _file_with(self, key: str) -> SettingsFile:
        return next((each for each in self._files if key in each.values), self._files[0])

    def raw(self, key: str) -> Any:
        """Return the value as the file has it, or None."""
        return self._file_with(key).values.get(key)

    def name(self, key: str) -> str:
        """Return the key and its file, for a message."""
        return f"{self._prefix}{key} in {self._file_with(key).name!r}"

    def quoted(self, key: str) -> str:
        """Like `name`, with the value."""
        return f"{self._prefix}{key}={reprlib.repr(self.raw(key))} in {self._file_with(key).name!r}"

    def unfit(self, key: str, expected: str) -> CheckpointError:
        found = reprlib.repr(self.raw(key)) if key in self else "missing"
        return CheckpointError(
            f"{self.name(key)} must be {expected}, but is {found}. Give it the value that the run "
            "was trained with."
        )

    def get(self, key: str, hint: Any, default: Any = None) -> Any:
        """Return a value of the annotated type, or the default if the key is absent or null."""
        value = self.raw(key)
        if value is None and default is not REQUIRED:
            return default
        for each in (value, _as_numbers(value)):
            with contextlib.suppress(UnfitError, OverflowError):
                return conform(each, hint)
        raise self.unfit(key, describe(hint))

    def section(self, key: str) -> "Settings":
        """Return the settings under a key, merged from all files that have some."""
        if not isinstance(self.raw(key), Mapping | None):
            raise self.unfit(key, "a section of keys and values")
        files = []
        for name, values in (each for each in self._files if key in each.values):
            if not isinstance(values[key], Mapping):
                break
            files.append(SettingsFile(name, values[key]))
        files = files or [SettingsFile(self._file_with(key).name, {})]
        return Settings(*files, prefix=f"{self._prefix}{key}.")

    def check_keys(self, known: Collection[str], context: ReadContext) -> None:
        """Raise for any other key, unless --ignore names it."""
        unknown = self.listed - set(known)
        for each in self._files:
            keys = [f"{self._prefix}{key}" for key in unknown if self._file_with(key) is each]
            context.reject_unknown(f"settings of {each.name!r}:", keys)
