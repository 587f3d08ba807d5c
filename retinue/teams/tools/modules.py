"""Runs a team's Python files, so that `import config` finds the team's own, and never another team's."""

import builtins
import hashlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any


def run_file(source: Path) -> ModuleType:
    """Run the file afresh. The modules beside it are imported once, under a package for their folder."""
    package = f"retinue_team_{hashlib.sha256(bytes(source.parent)).hexdigest()[:12]}"
    if package not in sys.modules:
        sys.modules[package] = _Folder(package, source.parent)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    name = f"{package}.{source.stem}"
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None))
    module.__file__ = str(source)
    exec(compile(source.read_bytes(), source, "exec"), _with_own_imports(module))
    return module


class _Folder(ModuleType):
    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name)
        self.__path__ = [str(folder)]
        self.__spec__ = ModuleSpec(name, None, is_package=True)

    def __import__(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        """Import a module.

        An installed one comes first, so that a team's `email.py` cannot hide the standard one.
        """
        top = name.partition(".")[0]
        if level or top in sys.modules or not PathFinder.find_spec(top, self.__path__) or find_spec(top):
            return __import__(name, globals, locals, fromlist, level)
        return __import__(name, {"__package__": self.__name__}, None, fromlist, 1)


def _with_own_imports(module: ModuleType) -> dict[str, Any]:
    folder = sys.modules[module.__name__.partition(".")[0]]
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": folder.__import__}
    return vars(module)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        _with_own_imports(module)
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not isinstance(sys.modules.get(name.partition(".")[0]), _Folder):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
