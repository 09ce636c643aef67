"""Puts fused attention kernels behind one interface. None of them builds a length x length matrix."""
