"""Rules for the source that import-linter and ruff cannot state."""

import ast
import dataclasses
import functools
import inspect
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import pytest

import oce_agents
import oce_envs

PACKAGES = ("oce_envs", "oce_agents", "oce_lab")
HEAVY = {
    *("PIL", "distributed", "joblib", "matplotlib", "pandas", "pyarrow", "pydantic", "rich"),
    *("numba", "scipy"),
    *("sb3_contrib", "stable_baselines3", "torch"),
}
FORWARDS_KEYWORDS = {oce_envs.make_vec}  # To the environment that its caller names.
LAB = (
    "oce_lab:plot_solution",
    "oce_lab:run_benchmark",
    "oce_lab.comparison:compare",
    "oce_lab.comparison:Comparison",
    "oce_lab.callbacks:ExactValueCallback",
    "oce_lab:run_study",
    "oce_lab.studies.result:StudyResult",
)


@functools.cache
def modules():
    trees = {}
    for package in PACKAGES:
        folder = Path(find_spec(package).origin).parent
        for path in folder.rglob("*.py"):
            name = ".".join(path.relative_to(folder.parent).with_suffix("").parts)
            trees[name.removesuffix(".__init__")] = ast.parse(path.read_bytes())
    return trees


def imports(node, function=None):
    """Each module that is imported under `node`, with the function that imports it, if any."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, function) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in modules() else node.module, function
    for child in ast.iter_child_nodes(node):
        yield from imports(child, node.name if isinstance(node, ast.FunctionDef) else function)


@functools.cache
def loads_a_heavy_library(module):
    if module not in modules():
        return module.partition(".")[0] in HEAVY
    at_top = (name for name, function in imports(modules()[module]) if function is None)
    return any(map(loads_a_heavy_library, at_top))


def test_a_function_imports_only_to_defer_a_heavy_library():
    needless = [
        f"{module}.{function} imports {name}"
        for module, tree in modules().items()
        for name, function in imports(tree)
        if function and not loads_a_heavy_library(name)
    ]
    assert needless == []


def public_names():
    for package in (oce_envs, oce_agents):
        yield from (f"{package.__name__}:{name}" for name in package.__all__)
    entry_points = (str(spec.entry_point) for spec in gym.registry.values())
    yield from (name for name in entry_points if name.startswith("oce_envs."))
    yield from LAB


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] in PACKAGES


def callables(thing):
    """A function, or a class and its public methods, or those of a module."""
    if inspect.ismodule(thing):
        for name, member in vars(thing).items():
            is_public = name[0] != "_" and name in getattr(thing, "__all__", [name])
            if is_public and getattr(member, "__module__", None) == thing.__name__:
                yield from callables(member)
    elif callable(thing):
        yield thing
    if inspect.isclass(thing):
        for name, method in inspect.getmembers(thing, inspect.isroutine):
            if (name[0] != "_" or name == "__call__") and callable(method) and is_ours(method):
                yield method


def faults(thing):
    text = inspect.getdoc(thing) or ""
    if not text:
        yield "has no docstring"
    function = thing
    if inspect.isclass(thing):
        function = thing.__init__
        if not is_ours(function) or getattr(thing, "_is_protocol", False):
            return
    explained = set(re.findall(r"^ {4}\**(\w+)(?: \(.*?\))?: ", text, re.MULTILINE))
    for names in re.findall(r"^- (`.*?`):", text, re.MULTILINE):  # Gymnasium's form
        explained |= set(re.findall(r"`(\w+)`", names))
    if dataclasses.is_dataclass(thing):  # A field may have a docstring of its own.
        source = "".join(inspect.getsource(base) for base in thing.__mro__ if is_ours(base))
        explained |= set(re.findall(r'^ {4}(\w+): .*\n {4}r?"""', source, re.MULTILINE))
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in {"self", *explained} and name[0] != "_":
            yield f"does not explain {name}"
        if parameter.kind is parameter.VAR_KEYWORD and thing not in FORWARDS_KEYWORDS:
            yield f"hides its arguments in **{name}"


@pytest.mark.parametrize("name", list(public_names()))
def test_the_public_api_explains_each_argument(name):
    found = [
        f"{thing.__qualname__} {fault}"
        for thing in callables(pkgutil.resolve_name(name))
        for fault in faults(thing)
    ]
    assert found == []
