"""What C has and Numba lacks: pointers, calls by address, and a few instructions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

EXPORTED: list[Callable[..., int]] = []

_WORD, _INT, _BYTES = ir.IntType(64), ir.IntType(32), ir.IntType(8).as_pointer()


def helper(function: Callable[..., Any]) -> Any:
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", **options)(function)


def export(function: Callable[..., int]) -> Callable[..., int]:
    EXPORTED.append(function)
    return function


@intrinsic
def pointer(_: Any, address: Any, kind: Any) -> Any:
    """To values of a NumPy type."""
    result = types.CPointer(kind.instance_type)

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        return builder.inttoptr(given[0], context.get_value_type(result))

    return result(types.int64, kind), generate


@intrinsic
def reinterpret(_: Any, value: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        return builder.bitcast(given[0], context.get_value_type(kind.instance_type))

    return kind.instance_type(value, kind), generate


@intrinsic
def byte_swapped(_: Any, value: Any) -> Any:
    return value(value), lambda context, builder, _, given: builder.bswap(given[0])


@intrinsic
def memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, given: Any) -> None:
        to, start = (builder.inttoptr(address, _BYTES) for address in given[:2])
        cgutils.raw_memcpy(builder, to, start, given[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """A hint, which never faults."""

    def generate(context: Any, builder: Any, _: Any, given: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(given[0], _BYTES), _INT(0), _INT(3), _INT(1)])

    return types.void(types.int64), generate


@intrinsic
def stream_line(_: Any, target: Any, source: Any) -> Any:
    """Copies 64 bytes to an aligned address, past the cache. A ``fence`` must follow the last."""

    def generate(context: Any, builder: Any, _: Any, given: Any) -> None:
        to, start = (builder.inttoptr(a, ir.VectorType(_WORD, 8).as_pointer()) for a in given)
        store = builder.store(builder.load(start, align=1), to, align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(types.int64, types.int64), generate


@intrinsic
def fence(_: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, given: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """A C function with a tuple of integers. Where it returns an int, take the low 32 bits."""
    words = types.UniTuple(types.int64, len(arguments))

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        kind = ir.FunctionType(_WORD, [_WORD] * len(words)).as_pointer()
        return builder.call(
            builder.inttoptr(given[0], kind), cgutils.unpack_tuple(builder, given[1])
        )

    return types.int64(types.int64, words), generate
