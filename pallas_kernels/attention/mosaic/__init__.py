"""What the attention kernels of every GPU generation share."""
