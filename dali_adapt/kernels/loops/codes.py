"""The numbers that kernels and their callers agree on."""

# Number types, in the order of their codes.
TYPE_NAMES = (
    *("bool", "uint8", "int8", "uint16", "int16", "float16", "float32"),
    *("uint32", "int32", "uint64", "int64", "float64"),
)
BOOL, UINT8, INT8, UINT16, INT16, FLOAT16, FLOAT32, UINT32, INT32, UINT64, INT64, FLOAT64 = range(
    12
)

# What becomes of gathered values. A wide normalization computes in float64.
KEEP, TO_FLOAT32, TO_FLOAT64, TO_INT64, NORMALIZE, NORMALIZE_WIDE = range(6)

# HDF5's filters.
GZIP, SHUFFLE, FLETCHER32 = 1, 2, 3
LZF, BLOSC, LZ4, BITSHUFFLE, ZSTD = 32000, 32001, 32004, 32008, 32015
BITSHUFFLE_ALONE, BITSHUFFLE_LZ4, BITSHUFFLE_ZSTD = 0, 2, 3

# The columns of a line that describes one filter. The last three are C functions.
NUMBER, MASK_BIT, ITEM_BYTES, BLOCK_ITEMS, COMPRESSOR, DECODE, PREPARE, FINISH = range(8)
FILTER_COLUMNS = 8

VALUES_IN_A_PIECE = 512  # which is prefetched, converted and written before the next

DONE = -1  # in place of the first row that a kernel has refused
