"""The source files and installed packages that a user's code imports."""

import ast
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

DYNAMIC_IMPORT = re.compile(rb"\b(import_module|__import__|spec_from_file_location|run_path|exec)\(")


@dataclass
class Imports:
    """The transitive imports of some source files, including those inside functions.

    Attributes:
        files: The content of each file outside the installed packages.
        module_names: The names under which `files` are imported.
        packages: The top-level names of the installed packages.
        has_deferred_import: Whether a function in `files` imports one of `files`.
    """

    files: dict[Path, bytes] = field(default_factory=dict)
    module_names: set[str] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)
    has_deferred_import: bool = False


@cache
def is_installed(file: str) -> bool:
    """Return whether `file` belongs to Python, to an installed package or to flowsiege."""
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    roots = [Path(__file__).parents[1], *map(Path, directories)]
    path = Path(file).resolve()
    return "site-packages" in path.parts or any(path.is_relative_to(root.resolve()) for root in roots)


def find_imports(entry_files: Iterable[tuple[Path, str]], search_directories: Iterable[Path] = ()) -> Imports:
    """Follow import statements without running them.

    Args:
        entry_files: Each file with the name of its package.
        search_directories: What the code added to `sys.path`. A dynamic import may name any file there.
    """
    added_directories = [directory for directory in search_directories if not is_installed(str(directory))]
    imports, pending, visited = Imports(), list(entry_files), set()
    while pending:
        file, package = pending.pop()
        if (file := file.resolve()) in visited:
            continue
        visited.add(file)
        imports.files[file] = file.read_bytes()
        if DYNAMIC_IMPORT.search(imports.files[file]):
            for directory in {file.parent, *map(Path.resolve, added_directories)}:
                for candidate in _list_importable_files(directory):
                    imports.files.setdefault(candidate, candidate.read_bytes())
        for node, is_in_function in _walk_source(file, imports.files[file]):
            for name in _list_imported_names(node, package):
                for spec in _find_specs(name):
                    if spec.origin and spec.has_location and is_installed(spec.origin):
                        imports.packages.add(name.partition(".")[0])
                        break
                    if spec.origin and spec.has_location:
                        pending.append((Path(spec.origin), spec.parent or ""))
                        imports.module_names.add(spec.name)
                        imports.has_deferred_import |= is_in_function
    return imports


def _list_importable_files(directory: Path) -> list[Path]:
    """Return the files that a dynamic import in `directory` may name."""
    in_packages = (file for marker in directory.glob("*/__init__.py") for file in marker.parent.rglob("*.py"))
    files = {*directory.glob("*.py"), *directory.glob("[!.]*/*.py"), *in_packages}
    return [file for file in files if file.is_file()]


def _walk_source(file: Path, content: bytes) -> Iterator[tuple[ast.AST, bool]]:
    """Yield each node and whether a function contains it; none for a compiled or invalid file."""
    pending: list[tuple[ast.AST, bool]] = []
    with suppress(SyntaxError, ValueError):
        pending.append((ast.parse(content, file), False))
    while pending:
        node, is_in_function = pending.pop()
        yield node, is_in_function
        is_in_function |= isinstance(node, ast.FunctionDef | ast.Lambda)
        pending += [(child, is_in_function) for child in ast.iter_child_nodes(node)]


def _list_imported_names(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        with suppress(ImportError):  # a relative import outside a package
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            return [f"{module}.{alias.name}" for alias in node.names]
    return []


def _find_specs(name: str) -> Iterator[ModuleSpec]:
    """Yield the spec of each module along a dotted name, without importing the parent packages."""
    top_level, *children = name.split(".")
    if top_level in sys.builtin_module_names or top_level == "__main__":
        return
    module = sys.modules.get(top_level)
    spec = (
        getattr(module, "__spec__", None) if top_level in sys.modules else importlib.util.find_spec(top_level)
    )
    for child in children:
        if spec is None:
            return
        yield spec
        directories = list(spec.submodule_search_locations or ())
        parent_name, spec = spec.name, PathFinder.find_spec(child, directories)
        if spec is not None:
            spec.name = f"{parent_name}.{child}"
    if spec is not None:
        yield spec
