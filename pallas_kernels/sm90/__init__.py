"""What every operation's Hopper kernels share. Only the Mosaic backend imports it."""

from pallas_kernels.sm90.internals import share_compiled_kernels

share_compiled_kernels()
