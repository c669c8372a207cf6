"""Runs of Mosaic kernels that overlap one another, by programmatic dependent launch.

A decode step is hundreds of short kernels, and memory idles while each one starts and ends. In a
chain, a kernel starts beside the one before it, loads its first weights, and only then waits for
its inputs (`internals.await_inputs`).

That takes an edge between two kernels of one CUDA graph, and XLA gives each custom call a graph of
its own. So `link` replaces each run of kernels in a lowered program with one custom call, and
`launch` compiles those kernels and launches them from that call.

A program that is not linked runs the same kernels one after another, with the same results.
"""
