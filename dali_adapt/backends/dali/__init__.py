"""The DALI executor. Nothing outside this folder imports nvidia.dali."""
