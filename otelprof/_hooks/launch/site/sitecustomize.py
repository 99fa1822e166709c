"""The first thing that a job's Python child runs. It loads otelprof once a framework is loaded.

Any version of Python may find this file, and most children never train. So it imports nothing, and
leaves the environment and the path as they would have been. `multiprocessing` runs its text.
"""

import os
import sys

_AWAITED = ("torch", "jax", "otelprof")


class _Finder:
    def __init__(self, handed):
        self.handed, self.asking = handed, False

    def find_spec(self, name, path=None, target=None):
        if name not in _AWAITED or self.asking:
            return None
        self.asking = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self.asking = False
        execute = getattr(spec and spec.loader, "exec_module", None)

        def execute_and_adopt(module):
            execute(module)
            if module.__name__ == name:  # An archive's modules share one loader.
                spec.loader.exec_module = execute
                self.adopt()

        if execute is not None:
            spec.loader.exec_module = execute_and_adopt
        return spec

    def adopt(self):
        if self in sys.meta_path:
            # A new list, as an import may be halfway through this one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            try:
                from otelprof._hooks.launch.child import adopt
            except ImportError:
                return
            adopt(self.handed)


def wait(message):
    handed, _, interpreter = message.partition(" ")
    if interpreter == str(sys.hexversion) + sys.prefix:
        finder = _Finder(handed)
        sys.meta_path.insert(0, finder)
        if any(name in sys.modules for name in _AWAITED):
            finder.adopt()


if __name__ == "sitecustomize":
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    sys.path_importer_cache.pop(here, None)
    rest = [entry for entry in os.environ.get("PYTHONPATH", "").split(":") if entry != here]
    os.environ["PYTHONPATH"] = ":".join(rest)
    if not rest:
        del os.environ["PYTHONPATH"]
    wait(os.environ.pop("_OTELPROF_PARENT", ""))
    # The module that this one hid. If there is none, `site` expects the ImportError.
    ours = sys.modules.pop("sitecustomize")
    __import__("sitecustomize")
