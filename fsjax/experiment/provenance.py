"""Records which code produced an experiment's runs, so that one table never mixes two versions."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import platform
import site
import subprocess
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fsjax import methods
from fsjax.errors import InputError
from fsjax.experiment.plan import Plan
from fsjax.methods.ensemble import get_member
from fsjax.networks.backbones import registry
from fsjax.networks.checkpoints import import_backbone

PACKAGES = ("fsjax", "jax", "jaxlib", "flax", "optax", "numpy")
PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# In a clone, uncommitted changes to these paths count as an edit of a built-in method.
METHOD_PATHS = ("losses.py", "training.py", "methods", "networks", "scoring")

Record = dict[str, Any]


def extend_records(
    manifest: dict[str, Any], plan: Plan, accept_changes: bool, path: Any
) -> list[Record]:
    """Returns the manifest's records of provenance, with one more if anything has changed.

    Raises:
        InputError: If code that the earlier runs used has been edited, unless `accept_changes`.
    """
    records = manifest.get("provenance", [])
    record: Record = {
        "versions": {"python": platform.python_version()} | {x: _get_version(x) for x in PACKAGES},
        "git_commit": _run_git(Path.cwd(), "rev-parse", "HEAD"),
        "code": _hash_method_code(plan),
    }
    earlier = records[-1]["code"] if records else {}
    changed = [
        name for name, digest in record["code"].items() if earlier.get(name, digest) != digest
    ]
    if changed and not accept_changes:
        raise InputError(
            f"{path}: {', '.join(changed)} has changed since the runs there were trained. "
            "Use a new workdir, or pass --accept_code_changes to keep those runs beside new ones."
        )
    return records if record in records[-1:] else [*records, record]


def _hash_method_code(plan: Plan) -> dict[str, str]:
    """Returns a digest of the user's method, of each of their backbones, and of edits to fsjax."""
    digests = {}
    if commit := _run_git(PACKAGE_DIRECTORY, "log", "-1", "--format=%h", "--", "."):
        edits = _run_git(PACKAGE_DIRECTORY, "diff", "HEAD", "--", *METHOD_PATHS) or ""
        digests[f"fsjax at {commit}"] = _hash_objects(edits)
    if not plan.runs_detector and not methods.is_built_in(method := plan.trials[0].recipe.method):
        digests[plan.config["method"]] = _hash_objects(type(get_member(method)))
    names = {
        section[field]
        for trial in plan.trials
        for section in (trial.config["model"], trial.config.get("features", {}))
        for field in ("backbone", "fine_backbone")
        if isinstance(section.get(field), str)
    }
    for name in sorted(names):
        description = registry.parse_description(import_backbone(name))
        if description and description.family == registry.CUSTOM:
            digests[name] = _hash_objects(registry.get_custom_backbone(description))
        elif description:
            digests[registry.strip_commit(name)] = description.checksum
    return digests


def _hash_objects(root: Any) -> str:
    digest = hashlib.sha256()
    for part in _iterate_parts(root, {}):
        digest.update(part if isinstance(part, bytes) else part.encode())
    return digest.hexdigest()[:16]


def _iterate_parts(value: Any, visited: dict[int, Any]) -> Iterator[str | bytes]:
    """Yields what determines the behaviour of `value`, following the user's code that it refers to.

    It reads the loaded bytecode and not the files. A notebook has no file, a file may have been
    edited since its import, and comments or unrelated lines of a script should not count.
    """
    if isinstance(value, bytes | str | int | float | complex | Path | None):
        yield repr(value)
    elif isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield np.asarray(jax.random.key_data(value)).tobytes()
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        yield np.asarray(value).tobytes()
    elif id(value) not in visited:
        visited[id(value)] = value  # The reference keeps a temporary's id from being reused.
        for child in _list_children(value):
            yield from _iterate_parts(child, visited)


def _list_children(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [x for pair in value.items() for x in pair]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return _list_class_children(value)
    if "__wrapped__" in getattr(value, "__dict__", ()) or isinstance(
        value, staticmethod | classmethod
    ):
        return [value.__wrapped__]
    if isinstance(value, types.FunctionType) and _is_user_module(value.__module__):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [
            value.__code__,
            value.__defaults__,
            value.__kwdefaults__,
            cells,
            _list_globals(value),
        ]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [x.name for x in dataclasses.fields(value) if x.name != "parent"]
        return [type(value), *(getattr(value, name, None) for name in fields)]
    if _is_user_module(type(value).__module__):
        return [type(value)]
    return [getattr(value, "__name__", type(value).__name__)]


def _list_class_children(cls: type) -> list[Any]:
    own_classes = [base for base in cls.__mro__ if _is_user_module(base.__module__)]
    attributes = [
        (name, value)
        for base in own_classes
        for name, value in vars(base).items()
        if not name.startswith("__") or name == "__call__"
    ]
    return [cls.__name__, *attributes]


def _list_globals(function: types.FunctionType) -> list[Any]:
    """Returns the global values that `function` names, also as attributes of the user's modules."""
    names: list[str] = []
    codes = [function.__code__]
    for code in codes:
        names += code.co_names
        codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
    values, namespaces = [], [function.__globals__]
    for namespace in namespaces:
        for value in (namespace[name] for name in names if name in namespace):
            if not isinstance(value, types.ModuleType):
                values.append(value)
            elif _is_user_module(value.__name__) and not any(vars(value) is x for x in namespaces):
                namespaces.append(vars(value))
    return values


def _is_user_module(name: str | None) -> bool:
    """Returns False for fsjax, the standard library and installed packages."""
    if name == "__main__":
        return True
    if not (file := getattr(sys.modules.get(name or ""), "__file__", None)):
        return False
    libraries = [str(PACKAGE_DIRECTORY), sysconfig.get_path("stdlib"), site.getusersitepackages()]
    return not any(Path(file).is_relative_to(x) for x in (*libraries, *site.getsitepackages()))


def _get_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _run_git(directory: Path, *arguments: str) -> str | None:
    """Returns git's output, or None outside a repository or without git."""
    try:
        done = subprocess.run(["git", *arguments], cwd=directory, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.decode(errors="replace").strip()
