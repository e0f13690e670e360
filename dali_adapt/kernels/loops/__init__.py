"""The source of the compiled kernels, in Numba's subset of Python.

Only the compiler's process imports the modules here, ``codes`` aside, and it does so without the
rest of the package. Kernels take integers and addresses, allocate nothing and raise nothing.
"""
