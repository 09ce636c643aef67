"""Compiles and runs the Jinja templates of a dataset's entry, in a sandbox.

A row's text is only ever a value. An <image> or a <video> is a placeholder only where the template itself spells it.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2 import StrictUndefined, Undefined, meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.nativetypes import NativeCodeGenerator
from jinja2.sandbox import SandboxedEnvironment

from mmsp_processors.errors import DataError, RowError
from mmsp_processors.formats import filters
from mmsp_processors.formats.cells import Empty, ListCell, check_arithmetic
from mmsp_processors.formats.markup import Verbatim, Written
from mmsp_processors.formats.values import is_dialogue, parse_json

# While a template runs, this stands for the < of its own placeholders. Valid text never holds a lone surrogate.
_OWN = "\udbff"
_OPENING = re.compile(r"<(?=image>|video>|\Z)")  # The kind may come from the row, as in <{{ data_type }}>.
_OWN_PLACEHOLDER = re.compile(f"({_OWN}(?:image|video)>)")
_READING_FILES = (nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)
_Cells = Mapping[str, Any]


def _joined(outputs: Iterable[Any]) -> str:
    return "".join(map(_as_text, outputs))


@jinja2.pass_context
def _unchanged(_: Any, value: Any) -> Any:
    """Keeps Jinja from turning a constant, such as {{ none }}, into text while it compiles."""
    return value


class _Sandbox(SandboxedEnvironment):
    """An environment whose templates yield each expression's value, and not its text."""

    code_generator_class = NativeCodeGenerator
    concat = staticmethod(_joined)
    intercepted_binops = frozenset(("+", "-", "*", "/", "//"))

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, keep_trailing_newline=True, finalize=_unchanged)
        self.globals = {name: self.globals[name] for name in ("range", "dict", "namespace")}
        self.globals["raise_exception"] = filters.raise_exception
        del self.filters["random"]  # A row must always give the same tokens.
        self.filters.update(
            float=filters.to_float,
            int=filters.to_int,
            letter=filters.to_letter,
            tojson=filters.to_json,
            safe=lambda value: _with_texts(_as_data(value), _marked),
        )
        self.tests["none"] = filters.is_none

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        check_arithmetic(left, right)
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reads the attribute {attribute}")


@dataclass(frozen=True)
class Template:
    key: str  # Its place in the entry, such as templates.prompt.
    names: frozenset[str]  # The names that it takes from a row.
    compiled: jinja2.Template

    def text(self, cells: _Cells, columns: Iterable[str]) -> Any:
        """Returns the text that the template writes, or its messages, or else None. `columns` are for an error."""
        with self._explained(columns):
            outputs = list(self.compiled.generate(cells))
            if all(_is_nothing(output) for output in outputs):
                return None
            if len(outputs) == 1 and is_dialogue(outputs[0]):
                return _with_texts(_as_data(outputs[0]), _written)
            return _written(_joined(outputs))

    def value(self, cells: _Cells, columns: Iterable[str]) -> Any:
        """Returns the value of the only expression that the template writes, such as a list, or else its text."""
        return _with_texts(self._marked_value(cells, columns), _unmarked)

    def dialogue(self, cells: _Cells, columns: Iterable[str]) -> Any:
        """Returns messages or a history, which the template may give as a value or write as JSON."""
        value = parse_json(self._marked_value(cells, columns) or None, f"the result of {self.key}")
        return _with_texts(value, _written)

    def _marked_value(self, cells: _Cells, columns: Iterable[str]) -> Any:
        with self._explained(columns):
            outputs = list(self.compiled.generate(cells))
            visible = [output for output in outputs if not isinstance(output, str) or output.strip()]
            return _as_data(visible[0]) if len(visible) == 1 else _joined(outputs).strip()

    @contextmanager
    def _explained(self, columns: Iterable[str]) -> Iterator[None]:
        try:
            yield
        except RowError:
            raise
        except SecurityError as error:
            raise DataError(f"In the dataset's entry, {self.key} leaves the sandbox: {error}.") from None
        except jinja2.UndefinedError as error:
            raise RowError(f"in {self.key}, {error} (the row's columns are {', '.join(columns)})") from None
        except Exception as error:  # A template can provoke any of Python's errors.
            raise RowError(f"{self.key} fails on it: {error}") from None


@cache
def compiled(source: str, key: str) -> Template:
    """Returns the template with this text. `key` names it in errors."""
    sandbox = _Sandbox()
    try:
        tree = sandbox.parse(source)
        _check_reach(tree, key)
        names = meta.find_undeclared_variables(tree)
        _mark_own_placeholders(tree)
        return Template(key, frozenset(names), sandbox.from_string(tree))
    except jinja2.TemplateSyntaxError as error:
        problem = str(error.message).rstrip(".")
        raise DataError(f"{key} is not a valid template at its line {error.lineno}: {problem}") from None
    except SecurityError as error:
        raise DataError(f"{key} leaves the sandbox: {error}") from None


def _check_reach(tree: nodes.Template, key: str) -> None:
    """Refuses at once what the sandbox would refuse for each row."""
    if any(tree.find(kind) for kind in _READING_FILES):
        raise DataError(f"{key} leaves the sandbox: it reads another file")
    for node in tree.find_all(nodes.Getattr):
        if node.attr.startswith("__"):
            raise DataError(f"{key} leaves the sandbox: it reads the attribute {node.attr}")


def _mark_own_placeholders(node: nodes.Node) -> None:
    """Marks the placeholders in a template's text and strings, except in those that it looks for in a row's text."""
    if isinstance(node, nodes.TemplateData):
        node.data = _marked(node.data)
    elif isinstance(node, nodes.Const) and isinstance(node.value, str):
        node.value = _marked(node.value)
    elif not isinstance(node, nodes.Compare | nodes.Test):
        searched = _searched_text(node)
        for child in node.iter_child_nodes():
            if child is not searched:
                _mark_own_placeholders(child)


def _searched_text(node: nodes.Node) -> nodes.Node | None:
    """Returns the first argument of a text's method, such as split, or of the filter replace."""
    if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        return next(iter(node.args), None)
    if isinstance(node, nodes.Filter) and node.name == "replace":
        return next(iter(node.args), None)
    return None


def _marked(text: str) -> str:
    return _OPENING.sub(_OWN, text)


def _unmarked(text: str) -> str:
    return text.replace(_OWN, "<")


def _written(text: str) -> Written:
    pieces = [_unmarked(piece) for piece in _OWN_PLACEHOLDER.split(text)]
    pieces[::2] = map(Verbatim, pieces[::2])
    written = Written(_unmarked(text))
    written.pieces = tuple(pieces)
    return written


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _is_nothing(value: Any) -> bool:
    """Whether a value is null, an empty cell, or the result of an `if` without its `else`."""
    return value is None or type(value) in (Empty, Undefined)


def _as_data(value: Any) -> Any:
    """Returns an expression's value as lists, objects, texts and numbers."""
    if _is_nothing(value):
        return None
    if isinstance(value, str | Undefined):
        return str(value)  # An undefined name raises its error here.
    if isinstance(value, bytes | int | float):
        return value
    if isinstance(value, dict):
        return {key: _as_data(item) for key, item in value.items()}
    if isinstance(value, Iterable):
        return [_as_data(item) for item in value]
    raise TypeError("it writes a function; call it with ()")


def _as_text(value: Any) -> str:
    if value is None:
        raise ValueError("it writes a null into a text")
    return str(value if isinstance(value, Undefined | ListCell) else _as_data(value))
