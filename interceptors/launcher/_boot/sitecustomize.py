"""Python imports this at start-up, since the launcher puts its folder first on PYTHONPATH.

It imports nothing of gRPC's or ours until the program imports grpc, which may be after it has set variables
that grpc reads, or let gevent patch. Any Python that the program starts runs this, so it avoids new syntax.
"""

import importlib.util
import os
import sys
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))
_SPARE_NAME = "_grpc_guards"
_VARIABLE = "GRPC_GUARDS_LAUNCH"


def _is_ours(spec: Any) -> bool:
    """Many gRPC programs have a module of their own that is called `interceptors`."""
    folders = spec.submodule_search_locations or ()
    return any(
        os.path.isfile(os.path.join(each, "launcher", "_boot", "sitecustomize.py")) for each in folders
    )


class _Watcher:
    """An import hook. If the program's own `import interceptors` loads grpc, that one must end first."""

    def __init__(self) -> None:
        self.pending = {"grpc", "interceptors"}
        self.loading: Any = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.pending:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None and (name == "grpc" or _is_ours(spec)):
            spec.loader = _Loader(spec.loader, self)
        return spec

    def loaded(self) -> None:
        if self.pending and not self.loading:
            self.pending = set()
            _install()


class _Loader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.loading.add(module)
        try:
            self._loader.exec_module(module)
        finally:
            self._watcher.loading.discard(module)
        self._watcher.loaded()


def _package_name() -> str:
    """Where the program has taken our name, the package is loaded under another."""
    found = importlib.util.find_spec("interceptors")
    if found is None or _is_ours(found):
        return "interceptors"
    spec: Any = importlib.util.spec_from_file_location(_SPARE_NAME, os.path.join(_PACKAGE, "__init__.py"))
    module = sys.modules[_SPARE_NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return _SPARE_NAME


def _install() -> None:
    try:
        importlib.import_module(f"{_package_name()}.launcher._install").install_from_environment()
    except Exception as error:
        sys.stderr.write(
            f"grpc-guards: process {os.getpid()} of {sys.executable} is NOT guarded: {error!r}\n"
        )


def _put_first_on_pythonpath() -> None:
    others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each != _FOLDER]
    os.environ["PYTHONPATH"] = os.pathsep.join([_FOLDER, *others] if others != [""] else [_FOLDER])


def _stay_ahead_of_opentelemetry() -> None:
    """`opentelemetry-instrument` puts its own folder first, and its sitecustomize loads no other."""
    execv = os.execv

    def execv_with_us_first(path: Any, arguments: Any) -> Any:
        _put_first_on_pythonpath()
        return execv(path, arguments)

    vars(os)["execv"] = execv_with_us_first


def _start() -> None:
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _FOLDER]
    launched = _VARIABLE in os.environ
    if launched:
        if "grpc" in sys.modules:  # a .pth file has imported it
            _install()
        else:
            sys.meta_path.insert(0, _Watcher())
        if os.path.basename(getattr(sys, "argv", [""])[0]).startswith("opentelemetry-instrument"):
            _stay_ahead_of_opentelemetry()
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module("sitecustomize")  # the one that this file hides
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        if launched:
            _put_first_on_pythonpath()  # for spawned workers, as OpenTelemetry's has just taken that place


if __name__ == "sitecustomize":
    _start()
