"""Runs a team's Python files, so that `import config` finds the team's own, and never another team's."""

import builtins
import hashlib
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, cast


def run_file(source: Path, as_read: Mapping[str, bytes] | None = None) -> ModuleType:
    """Run the file afresh. The modules beside it are imported once, under a package for their folder.

    With `as_read`, from another process's `sources_of`, this runs what that process ran, whatever the files say now.
    """
    folder = _folder_of(source)
    package = folder.__name__
    folder.__sources__ |= as_read or {str(source): source.read_bytes()}
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    name = f"{package}.{source.stem}"
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None))
    module.__file__ = str(source)
    exec(folder.__compile__(str(source)), _with_own_imports(module))
    return module


def module_of(source: Path) -> ModuleType:
    """The module that the last run of this file made."""
    return sys.modules[f"{_folder_of(source).__name__}.{source.stem}"]


def sources_of(source: Path) -> dict[str, bytes]:
    """The files of this one's folder that have been run, by path, as they were then."""
    return dict(_folder_of(source).__sources__)


def _folder_of(source: Path) -> "_Folder":
    package = f"retinue_team_{hashlib.sha256(bytes(source.parent)).hexdigest()[:12]}"
    return cast(_Folder, sys.modules.setdefault(package, _Folder(package, source.parent)))


class _Folder(ModuleType):
    """Its own names have underscores, since each module that it imports becomes an attribute too."""

    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name)
        self.__path__ = [str(folder)]
        self.__spec__ = ModuleSpec(name, None, is_package=True)
        self.__sources__: dict[str, bytes] = {}

    def __compile__(self, path: str) -> CodeType:
        if path not in self.__sources__:
            self.__sources__[path] = Path(path).read_bytes()
        return compile(self.__sources__[path], path, "exec")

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
        folder = sys.modules[module.__name__.partition(".")[0]]
        exec(folder.__compile__(self.path), _with_own_imports(module))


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
