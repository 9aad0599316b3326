"""Vectors of 16 numbers for Numba's kernels. Importing this module imports Numba.

LLVM's own vectorizer gives up on a loop with a float minimum, a branch or a prefetch in it. These
are LLVM's portable vectors, which it splits into whatever registers the processor has.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 16

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_BFLOAT16_NAN = 0x7FC0
_intrinsic: Callable[[Any], Any] = intrinsic  # its callers leave out the first argument


class Vector(types.Type):
    """The Numba type. An operator takes it on the left, and it or a number on the right."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, _of(manager.lookup(vector.dtype).get_value_type()))


def _of(element: Any) -> Any:
    return ir.VectorType(element, WIDTH)


def _constant(element: Any, value: float) -> Any:
    return _of(element)([value] * WIDTH)


def _as_vector(context: Any, builder: Any, value: Any, given: Any, dtype: Any) -> Any:
    if isinstance(given, Vector):
        return value
    value = context.cast(builder, value, given, dtype)
    first = builder.insert_element(_of(value.type)(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(first, first, _constant(_INT32, 0))


def _address(context: Any, builder: Any, array: Any, args: Any, kind: Any) -> Any:
    data = context.make_array(array)(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), kind.as_pointer())


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _read(context: Any, builder: Any, array: Any, args: Any) -> Any:
    address = _address(context, builder, array, args, _of(context.get_value_type(array.dtype)))
    return builder.load(address, align=array.dtype.bitwidth // 8)


def _read_padded(context: Any, builder: Any, array: Any, args: Any) -> Any:
    element = context.get_value_type(array.dtype)
    left = builder.sub(context.make_array(array)(context, builder, args[0]).nitems, args[1])
    vector = cgutils.alloca_once(builder, _of(element))
    is_whole = builder.icmp_signed(">=", left, left.type(WIDTH))
    with builder.if_else(is_whole, likely=True) as (inside, at_end):
        with inside:
            builder.store(_read(context, builder, array, args), vector)
        with at_end:
            nan = _BFLOAT16_NAN if array.dtype == types.uint16 else math.nan
            builder.store(_constant(element, nan), vector)
            first = _address(context, builder, array, args, element)
            with cgutils.for_range(builder, left) as loop:
                value = builder.load(builder.gep(first, [loop.index]))
                filled = builder.insert_element(builder.load(vector), value, loop.index)
                builder.store(filled, vector)
    return builder.load(vector)


def _loader(read: Callable[[Any, Any, Any, Any], Any]) -> Any:
    @_intrinsic
    def load(typing: Any, array: Any, start: Any) -> Any:
        is_short = array.dtype == types.uint16

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = read(context, builder, array, args)
            if not is_short:
                return vector
            bits = builder.shl(builder.zext(vector, _of(_INT32)), _constant(_INT32, 16))
            return builder.bitcast(bits, _of(ir.FloatType()))

        return Vector(types.float32 if is_short else array.dtype)(array, types.intp), generate

    return load


load = _loader(_read_padded)
"""An array's floats from an index on, with NaN past its end. A uint16 stands for a bfloat16."""
load_whole = _loader(_read)
"""The same where the array is known to hold a whole vector."""


@_intrinsic
def store(typing: Any, array: Any, start: Any, vector: Any) -> Any:
    """Write a whole vector into an array of its dtype, which must have room for it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, array, args, args[2].type)
        builder.store(args[2], address, align=array.dtype.bitwidth // 8)

    return types.void(array, types.intp, Vector(array.dtype)), generate


@_intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to load `array[index]` into the cache. It may lie past the end."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, array, args, ir.IntType(8))
        flags = [_INT32(flag) for flag in (0, 3, 1)]  # for reading, into L1, as data
        kind = ir.FunctionType(ir.VoidType(), [address.type, *(flag.type for flag in flags)])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, *flags])

    return types.void(array, types.intp), generate


@_intrinsic
def full(typing: Any, value: Any) -> Any:
    """The same number in each lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _as_vector(context, builder, args[0], value, value)

    return Vector(value)(value), generate


@_intrinsic
def cast(typing: Any, vector: Any, to: Any) -> Any:
    """Widen floats, or cut them down to integers, whose range they must be in."""
    dtype = to.instance_type

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        if vector.dtype == dtype:
            return args[0]
        return (builder.fpext if isinstance(dtype, types.Float) else builder.fptosi)(args[0], kind)

    return Vector(dtype)(vector, to), generate


@_intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """`chosen` where the mask is set, and elsewhere `other`, which may be a number."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rest = _as_vector(context, builder, args[2], other, chosen.dtype)
        return builder.select(args[0], args[1], rest)

    return chosen(mask, chosen, other), generate


@_intrinsic
def multiply_add(typing: Any, first: Any, second: Any, term: Any) -> Any:
    """`first * second + term` in float64, with one rounding or two."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        vectors = [_as_vector(context, builder, *pair, types.float64) for pair in pairs]
        return _call(builder, f"llvm.fmuladd.v{WIDTH}f64", vectors[0].type, *vectors)

    return Vector(types.float64)(first, second, term), generate


@_intrinsic
def is_finite(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        size = _call(builder, f"llvm.fabs.v{WIDTH}f{vector.dtype.bitwidth}", kind, args[0])
        return builder.fcmp_ordered("<", size, _constant(kind.element, math.inf))

    return Vector(types.boolean)(vector), generate


@_intrinsic
def how_many(typing: Any, mask: Any) -> Any:
    """The number of lanes in which a mask is set."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(builder.zext(builder.bitcast(args[0], ir.IntType(WIDTH)), _INT64))

    return types.int64(mask), generate


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @_intrinsic
    def reduce(typing: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value, half = args[0], WIDTH
            while half := half // 2:
                order = _of(_INT32)([lane ^ half for lane in range(WIDTH)])
                value = combine(builder, value, builder.shuffle_vector(value, value, order))
            return builder.extract_element(value, _INT32(0))

        return vector.dtype(vector), generate

    return reduce


def _binary(combine: Callable[[Any, Any, Any], Any], result: Any = None) -> Any:
    @_intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            other = _as_vector(context, builder, args[1], right, left.dtype)
            return combine(builder, args[0], other)

        return (result or left)(left, right), generate

    return apply


def _add(builder: Any, left: Any, right: Any) -> Any:
    return (builder.add if _is_whole(left) else builder.fadd)(left, right)


def _multiply(builder: Any, left: Any, right: Any) -> Any:
    return (builder.mul if _is_whole(left) else builder.fmul)(left, right)


def _pick(order: str) -> Callable[[Any, Any, Any], Any]:
    def combine(builder: Any, left: Any, right: Any) -> Any:
        compare = builder.icmp_unsigned if _is_whole(left) else builder.fcmp_ordered
        return builder.select(compare(order, left, right), left, right)

    return combine


def _is_whole(vector: Any) -> bool:
    return isinstance(vector.type.element, ir.IntType)


def _operator(symbol: Any, apply: Any) -> None:
    @overload(symbol)
    def choose(left: Any, right: Any) -> Any:
        def run(left: Any, right: Any) -> Any:
            return apply(left, right)

        return run if isinstance(left, Vector) else None


# Where the first is NaN, these give the second. They take integers as unsigned.
minimum, maximum = _binary(_pick("<")), _binary(_pick(">"))
least, greatest, total_of = _reduction(_pick("<")), _reduction(_pick(">")), _reduction(_add)

_operator(operator.add, _binary(_add))
_operator(operator.mul, _binary(_multiply))
_operator(operator.eq, _binary(lambda b, x, y: b.fcmp_ordered("==", x, y), Vector(types.boolean)))
