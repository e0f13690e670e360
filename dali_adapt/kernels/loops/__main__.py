"""Compile the kernels for this processor into the file that is named, unless another process has.

The file has a SHA-256 of the rest, a line of JSON with each kernel's number of arguments, and an
object file that refers to nothing but the C library.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
from pathlib import Path

_FROM_THE_C_LIBRARY = ("llvm.", "memcpy", "memmove", "memset")
# Numba's way of reporting an exception starts here, and needs its runtime. No kernel raises one.
_NO_EXCEPTIONS = """
declare void @llvm.trap()
define void @numba_gil_ensure(i32* %state) {
  call void @llvm.trap()
  unreachable
}
"""


def compiled() -> bytes:
    import numba
    from llvmlite import binding as llvm

    from . import chunks, heap, order, rows, sparse  # noqa: F401  (importing lists their kernels)
    from .memory import EXPORTED

    counts = {kernel.__name__: kernel.__code__.co_argcount for kernel in EXPORTED}
    module = llvm.parse_assembly(_NO_EXCEPTIONS)
    for kernel in EXPORTED:
        signature = numba.int64(*[numba.int64] * counts[kernel.__name__])
        made = numba.cfunc(signature, error_model="numpy", _nrt=False)(kernel)
        own = llvm.parse_assembly(made.inspect_llvm())
        own.get_function(made.native_name).name = kernel.__name__
        module.link_in(own)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in counts:
            value.linkage = "internal"
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=3, jit=True
    )
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.slp_vectorization = True
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    for value in (*module.functions, *module.global_variables):
        if value.is_declaration and not value.name.startswith(_FROM_THE_C_LIBRARY):
            raise RuntimeError(f"a kernel depends on {value.name}")
    return json.dumps(counts).encode() + b"\n" + bytes(machine.emit_object(module))


def main(path: Path) -> None:
    with open(path.with_suffix(".lock"), "w") as lock:
        # Without locks, as on some network file systems, each rank compiles for itself.
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            body, unfinished = compiled(), path.with_suffix(f".{os.urandom(8).hex()}")
            unfinished.write_bytes(hashlib.sha256(body).digest() + body)
            unfinished.replace(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
