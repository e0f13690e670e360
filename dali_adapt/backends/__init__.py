"""Upload, row shuffle and transforms. Only the dali modules here import nvidia.dali."""
