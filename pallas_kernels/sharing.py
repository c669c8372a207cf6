"""Lets programs share their compiled kernels on JAX 0.11.2, as later releases do by themselves.

Mosaic compiles one kernel at a time, and keeps each under the hash of its module. JAX 0.11.2 writes
a serial number into every module, for naming dumps, so no kernel would ever be found again.
"""

import os
from typing import Any

import jax
from jax.experimental.mosaic.gpu import core


def share_compiled_kernels() -> None:
    if jax.__version_info__ != (0, 11, 2) or "MOSAIC_GPU_DUMP_TO" in os.environ:
        return
    serialize = core._run_serde_pass

    def without_serial_number(module: Any, **options: Any) -> Any:
        attributes = module.operation.attributes
        if "sym_name" in attributes:
            attributes["mosaic_gpu.dump_basename"] = attributes["sym_name"]
        return serialize(module, **options)

    core._run_serde_pass = without_serial_number
