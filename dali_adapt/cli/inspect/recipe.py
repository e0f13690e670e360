"""How to load some data: as a loader, and as the lines of Python that make the same one."""

from __future__ import annotations

import contextlib
import pprint
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ... import transforms as T
from ...errors import DataError, LoaderWarning
from ...loader.loader import DaliLoader
from ...rows.conversion import stored_bytes
from ...rows.dtypes import holds_arrays
from ...runtime.formatting import counted
from ...sources.base import Source
from ...transforms.decode import is_image_file

BATCH_SIZE = 64
_ROWS_TRIED = 256
_LINE_WIDTH = 96

Call = tuple[str, tuple[Any, ...]]  # a transform's name and arguments


class Choice(NamedTuple):
    """What the user has said of the data. The rest is guessed."""

    fields: Sequence[str] = ()
    group: str | None = None
    query: str | None = None
    key: Sequence[str] = ()


class Wrapper(NamedTuple):
    """What makes samples of a source's rows, such as Patches."""

    kind: Callable[..., Source]
    arguments: tuple[Any, ...]  # those after the source
    options: dict[str, Any]
    batch_size: int = BATCH_SIZE


@dataclass(frozen=True)
class Recipe:
    kind: Callable[..., Source]
    arguments: tuple[Any, ...]  # those before the fields
    fields: list[Any]
    options: dict[str, Any] = field(default_factory=dict)
    shown_place: str | None = None  # for the first argument, where that may hold a password
    steps: dict[int, list[Call]] = field(default_factory=dict)
    source: Source | None = None  # once it has been tried
    rows: tuple[str, ...] = ()  # then also what a row of each field is
    one_at_a_time: bool = False  # since its rows differ in shape, beyond what Pad can even out
    wrapper: Wrapper | None = None

    def tried(self) -> Recipe:
        """With its source, and the transforms without which it gives no batches. May raise."""
        source = self.kind(*self.arguments, self.fields, **self.options)
        if wrapper := self.wrapper:
            source = wrapper.kind(source, *wrapper.arguments, **wrapper.options)
        reader, steps, described = source._reader(), {}, []
        for index, kind in enumerate(reader.types):
            uneven = (kind is None or kind.dtype.hasobject) and not self.one_at_a_time
            rows = np.arange(min(len(source), _ROWS_TRIED if uneven else 1))
            (found,) = reader.read(rows, [index])
            described.append(str(found.row_type))
            if self.one_at_a_time:
                continue
            if needed := _needed_steps(found.gather(), reader.labels[index]):
                steps[index] = needed
        return replace(self, steps=steps, source=source, rows=tuple(described))

    @property
    def batch_size(self) -> int:
        if self.one_at_a_time:
            return 1
        return self.wrapper.batch_size if self.wrapper else BATCH_SIZE

    def loader(self, batch_size: int | None = None, **options: Any) -> DaliLoader:
        transform = {
            index: [getattr(T, name)(*arguments) for name, arguments in calls]
            for index, calls in self.steps.items()
        }
        batch_size = batch_size or self.batch_size
        assert self.source is not None  # tried() has made it
        return DaliLoader(self.source, batch_size, shuffle=True, transform=transform, **options)

    def code(self) -> str:
        name = self.kind.__name__
        arguments = [self.shown_place or self.arguments[0], *self.arguments[1:], self.fields]
        lines, names = [_call(f"source = {name}", _written(arguments, self.options))], [name]
        if wrapper := self.wrapper:
            written = ["source", *_written(wrapper.arguments, wrapper.options)]
            lines.append(_call(f"source = {wrapper.kind.__name__}", written))
            names.append(wrapper.kind.__name__)
        lines[-1] += f"  # {counted(len(self.source or ()), 'row')}: {'; '.join(self.rows)[:120]}"
        options = ["source", f"batch_size={self.batch_size}", "shuffle=True"]
        imports = [f"from dali_adapt import DaliLoader, {', '.join(names)}"]
        if self.steps:
            imports.append("from dali_adapt import transforms as T")
            each = (
                f"{index}: [{', '.join(f'T.{n}({_listed(a)})' for n, a in calls)}]"
                for index, calls in self.steps.items()
            )
            options.append(f"transform={{{', '.join(each)}}}")
        lines.append(_call("loader = DaliLoader", options))
        return "\n".join([*imports, "", *lines, "for batch in loader:", "    ..."])


@dataclass
class Survey:
    """What ``inspect`` prints."""

    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    slow: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    recipe: Recipe | None = None

    def settle(self, recipe: Recipe, given: bool) -> bool:
        """Try it, leaving out any guessed fields that cannot be loaded. False if none can."""
        with loader_warnings() as warned:
            self.recipe = recipe.tried() if given else self._loadable_part(recipe)
            if self.recipe is not None:
                self.recipe.loader(backend="torch", device="cpu").explain()
        self.slow += dict.fromkeys(warned)
        return self.recipe is not None

    def _loadable_part(self, recipe: Recipe) -> Recipe | None:
        def loadable(fields: list[Any]) -> list[Recipe]:
            try:
                return [replace(recipe, fields=fields).tried()]
            except DataError as error:
                if len(fields) == 1:
                    self.remarks.append(f"Left out: {error}")
                    return []
            return loadable(fields[: len(fields) // 2]) + loadable(fields[len(fields) // 2 :])

        parts = loadable(recipe.fields)
        if len(parts) < 2:
            return next(iter(parts), None)
        try:
            return replace(recipe, fields=[name for part in parts for name in part.fields]).tried()
        except DataError:
            return parts[0]


@contextlib.contextmanager
def loader_warnings() -> Iterator[list[str]]:
    """Show no warnings within. Afterwards, the list has the message of each LoaderWarning."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LoaderWarning)
        yield messages
    messages += [str(one.message) for one in caught if one.category is LoaderWarning]


def split_names(given: Sequence[str], known: Collection[str]) -> list[Any]:
    """Names may be given with commas between them, unless the whole is a name."""
    return [name for one in given for name in ([one] if one in known else one.split(",")) if name]


def stacked_columns(kinds: dict[Any, str]) -> list[Any]:
    """A table's columns as fields. Many number columns make one field, but for the last column."""
    *others, last = kinds
    numbers = [name for name in others if kinds[name] in ("float", "integer")]
    floats = [name for name in numbers if kinds[name] == "float"]
    stack = numbers if len(numbers) - len(floats) > 8 else floats  # stacking would round large ids
    if len(stack) < 2:
        return list(kinds)
    return [stack, *(name for name in others if name not in set(stack)), last]


def _holds_image_files(values: np.ndarray) -> bool:
    def start(value: Any) -> bytes:
        if isinstance(value, np.ndarray):
            return value[:16].tobytes() if value.ndim == value.itemsize == 1 else b""
        return stored_bytes(value[:16]) if isinstance(value, (str, bytes)) else b""

    return len(values) > 0 and all(is_image_file(start(value)) for value in values)


def _needed_steps(values: np.ndarray, label: str) -> list[Call]:
    if _holds_image_files(values):
        return [("DecodeImage", ()), ("Resize", (256,)), ("CenterCrop", (224,))]
    if not holds_arrays(values):
        return []
    if len({row.shape[1:] for row in values.flat if row.size}) > 1:
        raise DataError(
            f"The rows of {label} differ in more than their length. They need batch_size=1, or an "
            "image transform that gives them one size."
        )
    return [("Pad", ())]


def _written(arguments: Sequence[Any], options: dict[str, Any]) -> list[str]:
    return [*map(_literal, arguments), *(f"{name}={value!r}" for name, value in options.items())]


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return repr(value)
    lines = pprint.pformat(_with_ranges(value), compact=True, width=_LINE_WIDTH - 8)
    return lines.replace("\n", "\n    ")


def _with_ranges(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    if len(value) > 3 and type(value[0]) is int:
        run = range(value[0], value[0] + len(value))
        if value == list(run):
            return run
    return list(map(_with_ranges, value))


def _listed(values: tuple[Any, ...]) -> str:
    return ", ".join(map(repr, values))


def _call(start: str, arguments: list[str]) -> str:
    line = f"{start}({', '.join(arguments)})"
    if len(line) <= _LINE_WIDTH:
        return line
    return f"{start}(\n    " + ",\n    ".join(arguments) + ",\n)"
