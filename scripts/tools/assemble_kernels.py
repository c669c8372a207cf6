"""Compiles the sm80 kernels for cards that are not here, and checks shared memory and spills.

It needs JAX's CUDA plugin and ptxas (the `cuda` extra has both), but no GPU. It exits with 1 if a
kernel does not assemble, needs more shared memory than an RTX card gives, or spills much.
"""

import argparse
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

CAPABILITIES = ("8.0", "8.6", "8.9", "10.0", "10.3", "12.0", "12.1")
MAX_SHARED_BYTES = 99 * 1024
MAX_SPILL_BYTES = 256  # prefill keeps a few values of its masks on the stack

# As much of a card as XLA's compiler asks about.
TARGET = """platform_name: "CUDA" gpu_device_info {{
    cuda_compute_capability {{ major: {} minor: {} feature_extension: {} }}
    core_count: 84 fpus_per_core: 128
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    shared_memory_per_block: 49152 shared_memory_per_block_optin: 101376
    shared_memory_per_core: 102400 registers_per_block_limit: 65536
    registers_per_core_limit: 65536 clock_rate_ghz: 1.8 memory_bandwidth: 768000000000
    l2_cache_size: 6291456 device_memory_size: 51050250240
}}"""


def assemble(capability: str, pattern: str) -> bool:
    """Prints a line for each kernel of each case. Mosaic reads its settings as it is imported."""
    with tempfile.TemporaryDirectory() as dumps:
        os.environ |= {"MOSAIC_GPU_DUMP_TO": dumps, "JAX_PLATFORMS": "cpu"}
        import jax
        from jax.experimental import topologies

        from tests.pallas_kernels.published import CASES, lowering_for

        jax.config.update("jax_enable_compilation_cache", False)
        jax.devices()  # finds the plugin
        major, minor = map(int, capability.split("."))
        config = TARGET.format(major, minor, "ACCELERATED_FEATURES" if major >= 9 else "NONE")
        topology = topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1")
        card = jax.sharding.SingleDeviceSharding(topology.devices[0])

        sound = True
        for name in (name for name in CASES if re.search(pattern, name)):
            function, args = CASES[name]()
            args = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=card), args
            )
            with lowering_for((major, minor)):
                jax.jit(function).lower(*args).compile()
            for log in sorted(Path(dumps).glob("*.ptxas")):
                sound &= report(f"{capability:>4} {name:<28}", log)
                log.unlink()
        return sound


def report(label: str, log: Path) -> bool:
    def largest(pattern: str, text: str) -> int:
        return max(map(int, re.findall(pattern, text)), default=0)

    ptxas, resources = log.read_text(), log.with_suffix(".resources.txt").read_text()
    shared = largest(r"smem_scratch_bytes=(\d+)", resources) + largest(r"(\d+) bytes smem", ptxas)
    spills, registers = largest(r"(\d+) bytes spill", ptxas), largest(r"(\d+) registers", ptxas)
    sound = registers > 0 and shared <= MAX_SHARED_BYTES and spills <= MAX_SPILL_BYTES
    sizes = f"{registers:>3} registers, {shared:>6} bytes shared, {spills:>3} spilled"
    print(label, f"{log.stem.rpartition('_')[0]:<18}", sizes, "" if sound else "FAILED", flush=True)
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="*", default=CAPABILITIES)
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = [pool.submit(assemble, capability, args.only) for capability in args.capabilities]
        sys.exit(not all([run.result() for run in runs]))


if __name__ == "__main__":
    main()
