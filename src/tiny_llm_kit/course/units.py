"""Cut a file of Python into units: the pieces that `update` replaces one at a time.

A unit is a function, a method, a field, a constant, an imported name, a class's header, or any
other statement of a module. Of an exercise, the course owns only the contract.
"""

import ast
import copy
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from . import checksums, source
from .documents import Document

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom


@dataclass(frozen=True, eq=False)
class Unit:
    """It is on lines[start:end], and the course owns lines[start:stop]."""

    name: str  # Such as "Engine.step".
    node: ast.stmt
    owned: ast.stmt  # The node without what is the learner's, or another unit's.
    start: int
    stop: int
    end: int
    checksum: str
    owner: str = ""  # The class that it is in.

    @property
    def own_name(self) -> str:
        return self.name.removeprefix(f"{self.owner}.") if self.owner else self.name

    @property
    def answer(self) -> list[ast.stmt]:
        """The body of an exercise. Any other unit has none."""
        is_exercise = isinstance(self.node, ast.FunctionDef) and self.owned is not self.node
        return source.statements(self.node) if is_exercise else []  # type: ignore[arg-type]

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, Import)


def units_of(document: Document, exercises: Collection[str]) -> dict[str, Unit]:
    """Return the units by name, in order. `exercises` has the names of the file's exercises.

    A name that is defined twice belongs to its last definition, and the first gets a suffix.
    """
    found = list(_units_in(document, document.tree.body, exercises))
    last = {unit.name: unit for unit in found}
    return {
        unit.name if last[unit.name] is unit else f"{unit.name}#{place}": unit
        for place, unit in enumerate(found)
    }


def _units_in(
    document: Document, body: list[ast.stmt], exercises: Collection[str], owner: str = ""
) -> Iterator[Unit]:
    for node in body:
        start, end = source.first_line(node), node.end_lineno or node.lineno
        for own_name, owned in _parts(node, node is document.tree.body[0]):
            name, stop = f"{owner}.{own_name}" if owner else own_name, end
            is_class = isinstance(node, ast.ClassDef) and not owner
            if isinstance(node, Definition) and (is_class or name in exercises):
                owned, stop = _header(document, node)
            # A line that it shares with other code cannot be replaced, so it matches nothing.
            checksum = _checksum(owned) if _has_own_lines(node, body, stop) else ""
            yield Unit(name, node, owned, start, stop, end, checksum, owner)
        if isinstance(node, ast.ClassDef) and not owner:
            yield from _units_in(document, source.statements(node), exercises, node.name)


@functools.lru_cache(maxsize=8192)
def _checksum(node: ast.stmt) -> str:
    """Documents with the same text share their nodes, and most of a learner's files are such."""
    return checksums.of_syntax(node)


def _parts(node: ast.stmt, is_first: bool) -> Iterator[tuple[str, ast.stmt]]:
    if isinstance(node, Import):
        for alias in node.names:
            one = copy.copy(node)
            one.names = [alias]
            yield alias.asname or alias.name, one
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        yield "__doc__" if is_first else ast.unparse(node), node
    elif isinstance(node, ast.If):
        yield f"if {ast.unparse(node.test)}", node
    else:
        yield ", ".join(source.bound_names(node)) or ast.unparse(node), node


def _header(document: Document, node: Definition) -> tuple[ast.stmt, int]:
    """Return a definition with only its docstring for a body, and the line after that."""
    header = copy.copy(node)
    header.body = node.body[: ast.get_docstring(node) is not None]
    if header.body:
        return header, header.body[0].end_lineno or 0
    stop = source.first_line(node.body[0])
    while stop >= node.lineno and document.lines[stop - 1].strip()[:1] in ("", "#"):
        stop -= 1
    return header, stop


def _has_own_lines(node: ast.stmt, siblings: list[ast.stmt], stop: int) -> bool:
    inner = source.statements(node) if isinstance(node, Definition) else []
    if stop < node.lineno or (stop < (node.end_lineno or 0) and inner[0].lineno <= stop):
        return False
    if isinstance(node, ast.ClassDef) and inner and inner[0].lineno <= stop:
        return False
    return not any(
        other is not node and (other.lineno == node.end_lineno or other.end_lineno == node.lineno)
        for other in siblings
    )
