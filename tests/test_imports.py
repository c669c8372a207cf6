import ast
import re
import subprocess
import sys
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest

import gemma4_yoco

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ["kv_layout", "pallas_kernels", "gemma4_yoco"]  # each may import those before it
LAYERS = [  # of gemma4_yoco, likewise
    "__version__",
    "errors",
    "aliases",
    "compat",
    "runtime",
    "text",
    "media",
    "sampling",
    "models",
    "checkpoint",
    "speculative",
    "functional",
    "engine",
    "llm",
    "server",
    "bench",
    "evals",
    "cli",
]

IMPORT_EVERYTHING = """
import importlib, pkgutil, sys

class Trap:
    def find_spec(self, name, *_):
        if name in ("torch", "transformers"):
            sys.exit(f"{module} imports {name}")

sys.meta_path.insert(0, Trap())
for module in sys.argv[1:]:
    package = importlib.import_module(module)
    for _, module, _ in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.endswith(("__main__", ".harness")):  # the harness model needs lm_eval
            importlib.import_module(module)

from jax._src.xla_bridge import backends_are_initialized
assert not backends_are_initialized(), "an import has started a JAX backend"
"""

GENERATE_ON_XLA = """
import sys
from gemma4_yoco import LLM, SamplingParams
llm = LLM("random:tiny", max_model_len=32, max_num_seqs=1, attention="xla")
assert len(llm.generate([1, 2], SamplingParams(max_tokens=2, ignore_eos=True))[0].token_ids) == 2
import gemma4_yoco.functional.api, gemma4_yoco.cli, gemma4_yoco.server
mosaic = ("jax.experimental.mosaic", "jax.experimental.pallas.mosaic_gpu", "pallas_kernels.mosaic")
loaded = [name for name in sys.modules if name.startswith(mosaic)]
assert not loaded, loaded
"""

# The only modules that may use JAX's private parts.
INTERNALS = {
    "gemma4_yoco/compat.py",
    "gemma4_yoco/runtime/dispatch.py",
    "pallas_kernels/chains/launch.py",
    "pallas_kernels/chains/link.py",
    "pallas_kernels/mosaic/internals.py",
}
PRIVATE_MODULE = re.compile(r"jaxlib|jax\.(lib|interpreters|extend\.mlir|experimental\.mosaic)\b")
OTHERS_ATTRIBUTES = {
    *("_asdict", "_fields", "_make", "_replace"),  # NamedTuple's, which are public
    *("_dynamo", "_compile_all_devices"),  # torch's and transformers'
    "_exit",  # os's, which is public
}


def files_of(*packages):
    files = [file for package in packages for file in (ROOT / package).rglob("*.py")]
    assert files
    return files


@cache
def nodes_of(file):
    return list(ast.walk(ast.parse(file.read_bytes())))


def run(script, *args):
    command = [sys.executable, "-c", script, *args]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def imported_by(file):
    """Full dotted names, from anywhere in the file: functions and `TYPE_CHECKING` blocks too."""
    folder = file.relative_to(ROOT).parts[:-1]
    for node in nodes_of(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(folder))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def private_names_in(file):
    """Attributes and keywords with a leading underscore, those named to `getattr` included."""
    for node in nodes_of(file):
        match node:
            case (
                ast.Attribute(attr=name)
                | ast.keyword(arg=str(name))
                | ast.Call(
                    func=ast.Name(id="getattr" | "setattr" | "hasattr"),
                    args=[_, ast.Constant(value=str(name)), *_],
                )
            ) if re.match(r"_[^_]", name):
                yield name


def names_defined_in(file):
    for node in nodes_of(file):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(attr=name, value=ast.Name(id="self"))
            ):
                yield name


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_run_one_way(package):
    forbidden = {*PACKAGES[PACKAGES.index(package) + 1 :], "tests", "scripts"}
    imports = [(file, name) for file in files_of(package) for name in imported_by(file)]
    assert not [(file, name) for file, name in imports if name.split(".")[0] in forbidden]


def layer_of(name):
    """The layer of a name in gemma4_yoco. An exported one counts where it is defined."""
    part = name.split(".")[1]
    if part in gemma4_yoco.__all__:
        return getattr(gemma4_yoco, part).__module__.split(".")[1]
    return part


def test_each_layer_of_gemma4_yoco_imports_only_those_before_it():
    upward = []
    for file in files_of("gemma4_yoco"):
        layer = Path(file.relative_to(ROOT).parts[1]).stem
        if layer not in ("__init__", "__main__"):
            allowed = LAYERS[: LAYERS.index(layer) + 1]
            ours = [name for name in imported_by(file) if name.startswith("gemma4_yoco.")]
            upward += [f"{file}: {name}" for name in ours if layer_of(name) not in allowed]
    assert not upward, "\n".join(upward)


def test_only_the_named_modules_use_jaxs_private_parts():
    """A private name counts as another package's unless this project defines it."""
    files = files_of(*PACKAGES)
    allowed = OTHERS_ATTRIBUTES.union(*map(names_defined_in, files))
    uses = {}
    for file in files:
        modules = [name for name in imported_by(file) if name.startswith("jax")]
        found = {name for name in modules if "._" in name or PRIVATE_MODULE.match(name)}
        if found := found | set(private_names_in(file)) - allowed:
            uses[file.relative_to(ROOT).as_posix()] = found
    assert uses.keys() == INTERNALS, uses


def test_every_module_imports_without_torch_and_starts_no_backend():
    run(IMPORT_EVERYTHING, *PACKAGES)


def test_the_xla_backend_imports_nothing_of_mosaic():
    run(GENERATE_ON_XLA)
