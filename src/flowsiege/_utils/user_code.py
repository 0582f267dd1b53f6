"""Importing users' code so that equally named modules of different directories stay apart.

`sys.modules` holds the modules of one directory at a time. They are imported again after an edit.
"""

import importlib
import runpy
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from flowsiege._utils.source_files import Imports, find_imports, is_installed


@dataclass(eq=False)
class ImportScope:
    """The modules and `sys.path` entries that were added for the code in one directory."""

    active: ClassVar["ImportScope | None"] = None
    by_directory: ClassVar[dict[Path, "ImportScope"]] = {}

    directory: Path
    search_paths: list[str] = field(default_factory=list)
    modules: dict[str, ModuleType] = field(default_factory=dict)
    files: dict[Path, bytes] = field(default_factory=dict)  # their content at the time of the import
    deferred_names: set[str] = field(default_factory=set)  # of modules that a function may import later
    leading_paths: list[str] = field(default_factory=list)  # searched before `directory`
    edited_files: set[Path] = field(default_factory=set)  # imported again, even if the caller has them
    conflicting_paths: list[str] = field(default_factory=list)  # added, but hidden by loaded modules

    @classmethod
    def open_directory(cls, directory: Path) -> "ImportScope":
        """Return the scope of `directory`; a new one if any of its files was edited."""
        scope = cls.by_directory.setdefault(directory, cls(directory))
        if any(not file.is_file() or file.read_bytes() != old for file, old in scope.files.items()):
            scope = cls.by_directory[directory] = cls(directory, edited_files=set(scope.files))
        return scope

    def replace_after_conflict(self) -> "ImportScope":
        """Return a new scope for the same directory, in which `conflicting_paths` take precedence."""
        scope = ImportScope(
            self.directory, leading_paths=self.conflicting_paths, edited_files=self.edited_files
        )
        self.by_directory[self.directory] = scope
        return scope

    def activate_modules(self) -> None:
        """Replace the modules and search paths of the active scope by those of this one."""
        previous, ImportScope.active = ImportScope.active, self
        if previous is not None and previous is not self:
            for name in previous.deferred_names & sys.modules.keys():
                previous.modules.setdefault(name, sys.modules[name])
            for name in previous.modules:
                if sys.modules.get(name) is previous.modules[name]:
                    del sys.modules[name]
            sys.path[:] = [entry for entry in sys.path if entry not in previous.search_paths]
        sys.modules.update({name: m for name, m in self.modules.items() if name not in sys.modules})
        sys.path += [entry for entry in self.search_paths if entry not in sys.path]

    @contextmanager
    def record_imports(self) -> Iterator[None]:
        """Run code as `python FILE` would, with `directory` first on the path, and record its imports."""
        self.activate_modules()
        shadowed = self._remove_shadowed_modules()
        sys.modules.update(self.modules)
        known_names, known_paths = set(sys.modules), list(sys.path)
        sys.path[:0] = [*self.leading_paths, str(self.directory)]
        # Python validates bytecode by size and whole seconds, which misses a quick edit.
        skips_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            sys.dont_write_bytecode = skips_bytecode
            added_paths = list(Counter(sys.path) - Counter(known_paths))
            has_conflict = _find_hidden_names(added_paths) & known_names
            self.conflicting_paths = added_paths if has_conflict else []
            self.search_paths += [entry for entry in sys.path if entry not in known_paths]
            sys.path[:] = known_paths
            for name in sys.modules.keys() - known_names:
                self._record_module(name, sys.modules[name])
            sys.modules.update(shadowed)
            self.activate_modules()

    def _record_module(self, name: str, module: ModuleType) -> None:
        if _is_user_module(module):
            self.modules[name] = module
            if file := _get_file(module):
                self.files[file] = file.read_bytes()

    def _remove_shadowed_modules(self) -> dict[str, ModuleType]:
        """Take out of `sys.modules` what the caller imported from another file, or before an edit."""
        top_levels = _find_hidden_names([*self.leading_paths, str(self.directory)])
        if self.edited_files:
            top_levels |= {
                name.partition(".")[0]
                for name, module in list(sys.modules.items())
                if module is not self.modules.get(name) and _get_file(module) in self.edited_files
            }
        names = [name for name in sys.modules if name.partition(".")[0] in top_levels - {"__main__"}]
        return {name: sys.modules.pop(name) for name in names}


@dataclass(frozen=True, eq=False)
class UserCode:
    """An imported file or module.

    Attributes:
        scope: Where its imports are kept.
        namespace: Its global variables.
        entry_files: Its file with the name of its package, unless it is installed.
        package: The top-level name of the installed package that it is part of, if any.
    """

    scope: ImportScope
    namespace: dict[str, Any]
    entry_files: list[tuple[Path, str]]
    package: str | None = None

    def find_imports(self) -> Imports:
        """Return what the code can import. The scope then watches those files for edits."""
        with self.scope.record_imports():
            imports = find_imports(self.entry_files, map(Path, self.scope.search_paths))
        self.scope.files |= imports.files
        self.scope.deferred_names |= imports.module_names - sys.modules.keys()
        if self.package:
            imports.packages.add(self.package)
        return imports


def import_user_code(source: str) -> UserCode:
    """Run the `source` path/file.py, or import package.module with the working directory on the path."""
    file = Path(source).expanduser().resolve() if source.endswith(".py") else None
    scope = ImportScope.open_directory(file.parent if file else Path.cwd())
    importlib.invalidate_caches()
    try:
        code = _import_in_scope(scope, source, file)
        if not scope.conflicting_paths:
            return code
    except Exception:  # another fork's module may lack any name
        if not scope.conflicting_paths:
            raise
    return _import_in_scope(scope.replace_after_conflict(), source, file)


def _import_in_scope(scope: ImportScope, source: str, file: Path | None) -> UserCode:
    with scope.record_imports():
        if file:
            return UserCode(scope, runpy.run_path(str(file)), [(file, "")])
        module = importlib.import_module(source)
    if _is_user_module(module) and (file := _get_file(module)):
        return UserCode(scope, vars(module), [(file, module.__package__ or "")])
    return UserCode(scope, vars(module), [], source.partition(".")[0])


def _find_hidden_names(search_paths: list[str]) -> set[str]:
    """Return the names of users' loaded modules for which `search_paths` hold another file."""
    stems = {path.stem for entry in search_paths for path in Path(entry).glob("*")}
    specs = (PathFinder.find_spec(name, search_paths) for name in stems & sys.modules.keys() - {"__main__"})
    return {
        spec.name
        for spec in specs
        if spec and spec.origin and _is_user_module(sys.modules[spec.name])
        if Path(spec.origin).resolve() != _get_file(sys.modules[spec.name])
    }


def _get_file(module: object) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")  # `getattr` would trigger lazy modules
    return Path(file).resolve() if isinstance(file, str) and Path(file).is_file() else None


def _is_user_module(module: object) -> bool:
    if file := _get_file(module):
        return not is_installed(str(file))
    directories = getattr(getattr(module, "__dict__", {}).get("__spec__"), "submodule_search_locations", None)
    return any(Path(directory).is_dir() and not is_installed(directory) for directory in directories or ())
