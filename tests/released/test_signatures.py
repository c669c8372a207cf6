"""Every call that the released signatures took still binds, with the same meaning."""

import inspect
from functools import reduce
from importlib import import_module
from inspect import Parameter

import pytest

from tests.released.common import HERE, read_json

RELEASED = read_json(HERE / "signatures.json")
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def find(path):
    module, _, name = path.partition(":")
    if module == "gemma4_yoco.evals.harness":
        pytest.importorskip("lm_eval", reason="needs the extra `harness`")
    return reduce(getattr, name.split("."), import_module(module))


def spelling(default):
    """An enum's member and a dtype are spelled as the strings that they stand for."""
    plain = default is None or isinstance(default, int | float | tuple)
    return repr(default if plain else str(default))


@pytest.mark.parametrize("package", RELEASED["exports"])
def test_exports(package):
    module, names = import_module(package), RELEASED["exports"][package].split()
    assert set(names) <= set(module.__all__)
    assert all(hasattr(module, name) for name in names)


@pytest.mark.parametrize("path", RELEASED["properties"])
def test_properties(path):
    kind = find(path)
    offered = set(dir(kind))
    assert set(RELEASED["properties"][path].split()) <= offered


@pytest.mark.parametrize("path", RELEASED["signatures"])
def test_signature(path):
    now = inspect.signature(find(path)).parameters
    places = [name for name, parameter in now.items() if parameter.kind in POSITIONAL]
    keywords, known = False, set()
    for place, entry in enumerate(filter(None, RELEASED["signatures"][path].split(", "))):
        name, _, default = entry.partition("=")
        if name == "*":
            keywords = True
        elif name.startswith("**"):
            assert any(parameter.kind is Parameter.VAR_KEYWORD for parameter in now.values())
        else:
            known.add(name)
            assert name in now and now[name].kind in NAMED, f"{name} cannot be given by name"
            assert keywords or places[place : place + 1] == [name], f"{name} has moved"
            assert not default or spelling(now[name].default) == default, f"{name}'s default"
    added = (parameter for name, parameter in now.items() if name not in known)
    assert not [p.name for p in added if p.default is p.empty and p.kind not in VARIADIC]
