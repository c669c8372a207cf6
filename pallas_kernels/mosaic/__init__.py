"""What every operation's Mosaic kernels share. Only the Mosaic backends import it."""

from pallas_kernels.mosaic.internals import share_compiled_kernels

share_compiled_kernels()
