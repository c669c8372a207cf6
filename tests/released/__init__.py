"""All that release 0.1.0 offered. Every later release passes these tests as they are.

They use public names alone, and ask that each thing is still offered, never that it is all there
is. What a later release adds goes in new files.
"""
