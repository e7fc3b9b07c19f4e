"""The few operations that all array steps are made of, once for NumPy and once for torch.

`compiled` and `tensors` have the same functions, which agree to rounding. Each takes one channel
of a patch as a contiguous float32 (z, y, x) array and, but for `mix`, changes it in place. An
engine may put operations off, so a step reads and writes voxels only through or after them.
"""
