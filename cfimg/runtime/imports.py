"""Import and hash user-specified code. Stored files never trigger an import."""

import contextlib
import importlib.util
import modulefinder
import pkgutil
import site
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from cfimg.errors import CfimgError
from cfimg.runtime.files import hash_files, hash_json


def import_by_name(name: str) -> Any:
    """Import `module`, `module:attribute` or `file.py:attribute`."""
    module, _, attribute = name.partition(":")
    path = Path(module).expanduser().resolve() if module.endswith(".py") else None
    directory = str(path.parent) if path else ""
    sys.path.insert(0, directory)
    try:
        importlib.invalidate_caches()
        return pkgutil.resolve_name(f"{_import_file(path) if path else module}:{attribute}")
    except CfimgError:
        raise
    except (ImportError, AttributeError, ValueError, SyntaxError, FileNotFoundError) as error:
        raise CfimgError(
            f"cannot import {name} ({error}): pass a module in the working directory, or a .py file"
        ) from error
    finally:
        sys.path.remove(directory)


def _import_file(path: Path) -> str:
    """Execute a file, unless it is imported and unchanged, and return its key in `sys.modules`."""
    key, content_hash = path.stem, hash_files([path])
    if not key.isidentifier() or (key in sys.modules and _get_path(sys.modules[key]) != path):
        key = f"_user_module_{hash_json(str(path))}"  # another module has this file's name
    if key in sys.modules and vars(sys.modules[key]).get("_cfimg_hash") in (None, content_hash):
        return key
    spec = importlib.util.spec_from_file_location(key, path)
    assert spec is not None
    sys.modules[key] = module = importlib.util.module_from_spec(spec)
    try:
        # Cached bytecode is keyed by size and whole seconds, and can be older than the source.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[key]
        raise
    vars(module)["_cfimg_hash"] = content_hash
    return key


def _get_path(module: ModuleType) -> Path:
    return Path(getattr(module, "__file__", None) or "").resolve()


class _ModuleFinder(modulefinder.ModuleFinder):
    """Also follows `import_module` and `__import__`, where the module's name is a literal."""

    def scan_code(self, co: CodeType, m: modulefinder.Module) -> None:
        super().scan_code(co, m)
        if {"import_module", "__import__"} & {*co.co_names}:
            for name in co.co_consts:
                if isinstance(name, str) and all(map(str.isidentifier, name.split("."))):
                    with contextlib.suppress(ImportError):
                        self.import_hook(name)


def hash_user_code(name: str) -> str:
    """Return a hash of the module that `name` refers to, and of the user's modules that it imports.

    Imports are found statically, so those inside functions count. Installed libraries are not
    followed.
    """
    module = import_by_name(name.partition(":")[0])
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    directories = [
        str(directory)
        for directory in (_get_path(module).parent, *(Path(d).resolve() for d in ("", *sys.path)))
        if not any(directory.is_relative_to(Path(library).resolve()) for library in libraries)
    ]
    finder = _ModuleFinder(directories, excludes=["cfimg"])
    with contextlib.suppress(ImportError, SyntaxError, OSError):  # in a module that is never run
        if name.partition(":")[0].endswith(".py"):
            finder.run_script(str(_get_path(module)))
        else:
            finder.import_hook(module.__name__)
    paths = {_get_path(imported) for imported in (module, *finder.modules.values())}  # type: ignore[arg-type]
    return hash_json(sorted(hash_files([path]) for path in paths if path.is_file()))


@cache
def hash_cfimg_code() -> str:
    """Return a hash of cfimg's source, so that two versions never contribute to one run."""
    return hash_files(sorted(Path(__file__).parents[1].rglob("*.py")))
