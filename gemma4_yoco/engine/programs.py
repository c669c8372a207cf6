"""Compiled programs by function and shape, compiled side by side when several are missing."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh, Sharding
from jax.stages import Compiled, Lowered

from gemma4_yoco.models.layers.vocabulary import Vocabulary
from gemma4_yoco.models.model import Model
from gemma4_yoco.runtime import sharding
from gemma4_yoco.runtime.compilation import compiler_options
from gemma4_yoco.runtime.dispatch import launcher
from gemma4_yoco.runtime.executable_cache import ExecutableCache, put, take


@cache
def _jitted(function: Callable[..., Any], donate: tuple[str, ...], mesh: Mesh | None) -> Any:
    """Shared by all engines. Keyword-only parameters are static."""
    parameters = signature(function).parameters.values()
    static = [p.name for p in parameters if p.kind is Parameter.KEYWORD_ONLY]
    return jax.jit(
        sharding.per_device(mesh, function),
        static_argnames=static,
        donate_argnames=donate,
        compiler_options=compiler_options(),
    )


def _compile(lowered: Lowered, path: Path | None) -> Compiled:
    compiled = lowered.compile()
    if path:
        put(path, compiled)
    return compiled


class Programs:
    """One engine's programs. Its weights never change shape, so they are no part of a key."""

    def __init__(self, place: Mesh | Sharding, disk: ExecutableCache | None = None) -> None:
        """`place` is where the weights are: a mesh, or one device."""
        self._place, self._disk = place, disk
        self._mesh = place if isinstance(place, Mesh) else None
        self._launcher = cache(partial(launcher, place=place))
        self._compiled: dict[Hashable, tuple[Future[Any], Any]] = {}
        self._compiler: ThreadPoolExecutor | None = None

    def __len__(self) -> int:
        return len(self._compiled)

    def __call__(
        self, function: Callable[..., Any], *args: Any, donate: tuple[str, ...] = (), **static: Any
    ) -> Any:
        leaves, structure = jax.tree.flatten(
            [a for a in args if not isinstance(a, Model | Vocabulary)]
        )
        key = (function, structure, tuple(leaf.shape for leaf in leaves), *static.items())
        if self._compiler is None:
            return self._launcher(self._compiled[key][0].result())(*args)
        if key not in self._compiled:
            program, results = self._prepare(function, args, donate, static, structure)
            self._compiled[key] = self._compiler.submit(program), results
        return self._compiled[key][1]

    def _prepare(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        donate: tuple[str, ...],
        static: dict[str, Any],
        structure: Any,
    ) -> tuple[Callable[[], Compiled], Any]:
        """What is left of making a program for another thread to do, and its results' shapes."""
        abstract, path = sharding.abstract(self._place, args), None

        def lowered() -> tuple[Callable[[], Compiled], Any]:
            traced = _jitted(function, donate, self._mesh).trace(*abstract, **static)
            return partial(_compile, traced.lower(), path), traced.out_info

        if self._disk is None:
            return lowered()
        types = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(abstract)]
        name = function.__module__, function.__name__
        path = self._disk.path_of(repr((name, structure, types, static)))
        return take(path, abstract, otherwise=lambda: lowered()[0]()) or lowered()

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Inside, a call starts its compilation and returns shapes. Only such calls can run.

        It ends when all have compiled, or with the first error.
        """
        compiler = self._compiler = ThreadPoolExecutor()
        try:
            yield
            for future, _ in self._compiled.values():
                future.result()
        finally:
            self._compiler = None
            compiler.shutdown(cancel_futures=True)
            for key, (future, _) in list(self._compiled.items()):
                if future.cancelled() or future.exception():
                    del self._compiled[key]  # so that the next rehearsal tries again
