"""Programs, and one engine's compiled versions of them.

A step is a list of programs that work on one dictionary of values. Each takes its arguments from
there by name, and returns the entries that it adds or replaces. So the same list serves to run a
step on arrays, and to compile it ahead on their shapes.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial, wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, Sharding
from jax.stages import Compiled, Lowered

from gemma4_yoco.runtime import sharding
from gemma4_yoco.runtime.compilation import compiler_options
from gemma4_yoco.runtime.dispatch import launcher
from gemma4_yoco.runtime.executable_cache import ExecutableCache, put, take
from pallas_kernels.chains.launch import loading
from pallas_kernels.chains.link import Kernels, link

type Values = dict[str, Any]
type Key = tuple[Any, ...]  # a program, its arguments' structure and shapes, and its static ones


@dataclass(frozen=True, eq=False)
class Program:
    function: Callable[..., Values]
    arguments: tuple[str, ...]
    static: tuple[str, ...]  # its keyword-only parameters
    donates: tuple[str, ...]  # the arguments that it updates in place, and returns
    chained: bool  # whether it runs a decoder, whose short kernels gain by overlapping


def program(
    *, donates: tuple[str, ...] = (), chained: bool = False
) -> Callable[[Callable[..., Values]], Program]:
    def declare(function: Callable[..., Values]) -> Program:
        parameters = signature(function).parameters
        static = tuple(name for name, p in parameters.items() if p.kind is Parameter.KEYWORD_ONLY)
        arguments = tuple(name for name in parameters if name not in static)
        return Program(function, arguments, static, donates, chained)

    return declare


class Pipeline(NamedTuple):
    """Programs in the order in which they run, and the values that they start from."""

    programs: Sequence[Program]
    values: Values


class Executable(NamedTuple):
    compiled: Compiled
    launch: Callable[..., Values]


class _Compilation(NamedTuple):
    future: Future[Compiled]
    results: Values  # their shapes

    @property
    def failed(self) -> bool:
        return self.future.cancelled() or (self.future.done() and bool(self.future.exception()))


class Executables:
    """Compiled programs, by the shapes of their arguments. Any thread may compile."""

    def __init__(
        self, place: Mesh | Sharding, fixed: Iterable[str], disk: ExecutableCache | None = None
    ) -> None:
        """`place` is where the weights are. The values named in `fixed` never change shape."""
        self._place, self._fixed, self._disk = place, frozenset(fixed), disk
        self._mesh = place if isinstance(place, Mesh) else None
        self.ready: dict[Key, Executable] = {}
        self.concurrent = False  # whether independent kernels run side by side
        self.chains = False  # whether a `chained` program's kernels overlap
        self._started: dict[Key, _Compilation] = {}
        self._locks: dict[Key, threading.Lock] = {}

    def run(self, program: Program, values: Values) -> Values:
        """Launches a program, after compiling it if it is missing."""
        while (key := self._key(program, values)) not in self.ready:
            self.precompile([Pipeline([program], values)])
        return self.ready[key].launch(*(values[name] for name in program.arguments))

    def precompile(self, pipelines: Iterable[Pipeline]) -> None:
        """Compiles the programs that are missing, side by side. It ends at the first error.

        It waits for those that another thread has begun.
        """
        compiler, pending = ThreadPoolExecutor(), dict[Key, _Compilation]()
        try:
            for programs, values in pipelines:
                for program in programs:
                    if (key := self._key(program, values)) in self.ready:
                        values = values | self.ready[key].compiled.out_info
                        continue
                    if key not in pending:
                        pending[key] = self._start(key, program, values, compiler)
                    values = values | pending[key].results
            for key, (future, _) in pending.items():
                with suppress(CancelledError):  # by another thread's error: `run` tries again
                    compiled = future.result()
                    self.ready[key] = Executable(compiled, launcher(compiled, self._place))
        finally:
            compiler.shutdown(cancel_futures=True)

    def _start(
        self, key: Key, program: Program, values: Values, compiler: ThreadPoolExecutor
    ) -> _Compilation:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._started or self._started[key].failed:
                finish, results = self._lower(program, values)
                self._started[key] = _Compilation(compiler.submit(finish), results)
            return self._started[key]

    def _key(self, program: Program, values: Values) -> Key:
        varying = [values[name] for name in program.arguments if name not in self._fixed]
        leaves, structure = jax.tree.flatten(varying)
        static = (values[name] for name in program.static)
        return program, structure, tuple(leaf.shape for leaf in leaves), *static

    def _lower(self, program: Program, values: Values) -> tuple[Callable[[], Compiled], Values]:
        """The rest of a compilation, for another thread to do, and the shapes of its results."""
        abstract = sharding.abstract(self._place, tuple(values[name] for name in program.arguments))
        static, path = {name: values[name] for name in program.static}, None
        chained = program.chained and self.chains

        def lowered() -> tuple[Callable[[], Compiled], Values]:
            jitted = (
                _unshared(program) if chained else _jitted(program, self._mesh, self.concurrent)
            )
            traced = jitted.trace(*abstract, **static)
            own = traced.lower()
            return partial(_compile, own, link(own) if chained else {}, path), traced.out_info

        if self._disk is None:
            return lowered()
        types = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(abstract)]
        name, structure = program.function.__name__, self._key(program, values)[1]
        path = self._disk.path_of(repr((name, structure, types, static, self.concurrent, chained)))
        return take(path, abstract, otherwise=lambda: lowered()[0]()) or lowered()


@cache
def _jitted(program: Program, mesh: Mesh | None, concurrent: bool) -> Any:
    """A program under `jax.jit`, cached so that all engines share its traces."""
    return _jit(program, sharding.per_device(mesh, program.function), concurrent)


def _unshared(program: Program) -> Any:
    """The same as a new function, since JAX shares a function's lowerings and `link` changes one.

    The small kernels before and after its chains run side by side.
    """
    function = wraps(program.function)(lambda *args, **static: program.function(*args, **static))
    return _jit(program, function, concurrent=True)


def _jit(program: Program, function: Callable[..., Values], concurrent: bool) -> Any:
    return jax.jit(
        function,
        static_argnames=program.static,
        donate_argnames=program.donates,
        compiler_options=compiler_options(concurrent),
    )


def _compile(lowered: Lowered, kernels: Kernels, path: Path | None) -> Compiled:
    with loading(kernels):
        compiled = lowered.compile()
    if path:
        put(path, compiled, kernels)
    return compiled
