"""Writing machine code as Python: values with operators, and `for` and `with` as control flow.

Running a kernel's Python function does not compute anything. It appends instructions to an LLVM
function, so `for i in loop(n)` makes a loop in the machine code, while `for i in range(6)` repeats
its body six times.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

BOOL, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32, F64, POINTER, VOID = ir.FloatType(), ir.DoubleType(), ir.PointerType(), ir.VoidType()
Vector = ir.VectorType

_code: ContextVar[ir.IRBuilder] = ContextVar("code")


def _arithmetic(integer: str, real: str = "") -> Callable[["Value", Any], "Value"]:
    def operator(self: "Value", other: Any) -> "Value":
        a, b = _alike(self, other)
        if a.is_float:  # "contract" lets a product and a sum become one instruction
            return Value(getattr(_code.get(), real)(a.raw, b.raw, flags=["contract"]))
        return Value(getattr(_code.get(), integer)(a.raw, b.raw))

    return operator


def _comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def operator(self: "Value", other: Any) -> "Value":
        (a, b), code = _alike(self, other), _code.get()
        return Value((code.fcmp_ordered if a.is_float else code.icmp_signed)(symbol, a.raw, b.raw))

    return operator


class Value:
    """A number or a vector of them. An address is an int64, which counts bytes."""

    def __init__(self, raw: ir.Value) -> None:
        self.raw, self.type = raw, raw.type
        self.lanes: int | None = getattr(raw.type, "count", None)
        self.element = getattr(raw.type, "element", raw.type)
        self.is_float = self.element in (F32, F64)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __truediv__ = _arithmetic("sub", "fsub"), _arithmetic("", "fdiv")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of numbers from 0 up
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def within(self, limit: Any) -> "Value":
        """Whether it is at least 0 and below the limit."""
        return Value(_code.get().icmp_unsigned("<", *(each.raw for each in _alike(self, limit))))

    def is_nan(self) -> "Value":
        return Value(_code.get().fcmp_unordered("!=", self.raw, self.raw))

    def __neg__(self) -> "Value":
        return Value((_code.get().fneg if self.is_float else _code.get().neg)(self.raw))

    def __bool__(self) -> bool:
        raise TypeError("This value exists only at run time. Use `when` or `where`.")

    def to(self, element: ir.Type) -> "Value":
        """The same numbers in another type. Integers that widen are unsigned."""
        if element == self.element:
            return self
        wanted = Vector(element, self.lanes) if self.lanes else element
        if element in (F32, F64):
            name = "sitofp"
        else:
            name = (
                "fptosi"
                if self.is_float
                else "zext"
                if element.width > self.element.width
                else "trunc"
            )
        return Value(getattr(_code.get(), name)(self.raw, wanted))

    def view(self, other: ir.Type) -> "Value":
        """The same bits in another type."""
        return Value(_code.get().bitcast(self.raw, other))

    def shuffle(self, other: "Value", places: Iterable[int]) -> "Value":
        return Value(_code.get().shuffle_vector(self.raw, other.raw, vector(places, I32).raw))

    def splat(self, lanes: int) -> "Value":
        empty = ir.Constant(Vector(self.type, lanes), ir.Undefined)
        first = Value(_code.get().insert_element(empty, self.raw, I32(0)))
        return first.shuffle(first, [0] * lanes)

    # As an address.

    @property
    def pointer(self) -> "Value":
        return Value(_code.get().inttoptr(self.raw, POINTER))

    def load(self, kind: ir.Type = I64) -> "Value":
        return Value(_code.get().load(self.pointer.raw, typ=kind, align=1))

    def store(self, value: Any) -> None:
        _code.get().store(constant(value).raw, self.pointer.raw, align=1)

    def atomic(self, operation: str, operand: Any) -> "Value":
        """Do `add` or `xchg` in one step, and give the int64 that was here before."""
        raw = _code.get().atomic_rmw(operation, self.pointer.raw, constant(operand).raw, "acq_rel")
        return Value(raw)

    def load_atomic(self) -> "Value":
        return Value(_code.get().load_atomic(self.pointer.raw, "acquire", 8, typ=I64))

    def call(self, *arguments: Any, result: ir.Type = VOID) -> "Value":
        raws = [constant(argument).raw for argument in arguments]
        signature = ir.FunctionType(result, [raw.type for raw in raws])
        return Value(_code.get().call(_code.get().inttoptr(self.raw, signature.as_pointer()), raws))


class Variable:
    """A value that a loop changes. LLVM keeps it in a register."""

    def __init__(self, first: Any) -> None:
        code, first = _code.get(), constant(first)
        with code.goto_entry_block():
            self._place = code.alloca(first.type)
        self.set(first)

    def get(self) -> Value:
        return Value(_code.get().load(self._place))

    def set(self, value: Any) -> None:
        _code.get().store(constant(value).raw, self._place)


def constant(value: Any, kind: ir.Type = I64) -> Value:
    if isinstance(value, Value):
        return value
    if isinstance(kind, Vector):
        return vector([value] * kind.count, kind.element)
    return Value(ir.Constant(kind, float(value) if kind in (F32, F64) else int(value)))


def vector(values: Iterable[Any], element: ir.Type) -> Value:
    raws = [constant(value, element).raw for value in values]
    return Value(ir.Constant(Vector(element, len(raws)), raws))


def _alike(a: Any, b: Any) -> tuple[Value, Value]:
    """A Python number takes the other's type, and a scalar fills a vector."""
    if not isinstance(a, Value):
        return (constant(a), constant(b)) if not isinstance(b, Value) else _alike(b, a)[::-1]
    b = constant(b, a.type)
    if a.lanes != b.lanes:
        return (a, b.splat(a.lanes)) if a.lanes else (a.splat(b.lanes or 1), b)
    return a, b


def where(condition: Value, a: Any, b: Any) -> Value:
    a, b = _alike(a, b)
    return Value(_code.get().select(condition.raw, a.raw, b.raw))


def minimum(a: Value, b: Any) -> Value:
    """`a` if either is NaN, as in `maximum`."""
    return where(a > b, b, a)


def maximum(a: Value, b: Any) -> Value:
    return where(a < b, b, a)


def call(name: str, result: ir.Type, *arguments: Any) -> Value:
    """Call a function of this module, of LLVM or of the C library."""
    code, raws = _code.get(), [constant(argument).raw for argument in arguments]
    signature = ir.FunctionType(result, [raw.type for raw in raws])
    return Value(
        code.call(code.module.globals.get(name) or ir.Function(code.module, signature, name), raws)
    )


def address_of(name: str) -> Value:
    """Of a function or a global variable of this module."""
    return Value(_code.get().ptrtoint(_code.get().module.globals[name], I64))


def stack(size: int) -> Value:
    """The address of so many bytes, which last until the function returns."""
    code = _code.get()
    with code.goto_entry_block():
        place = code.alloca(I64, -(-size // 8))
    return Value(code.ptrtoint(place, I64))


@contextmanager
def function(
    module: ir.Module, name: str, arguments: int, result: ir.Type = VOID
) -> Iterator[list[Value]]:
    """Define a function of so many int64 arguments. It returns nothing, or 0, at its end."""
    defined = ir.Function(module, ir.FunctionType(result, [I64] * arguments), name)
    defined.attributes.add("noinline")
    defined.attributes.add("nounwind")
    entry, body = defined.append_basic_block(), defined.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    token = _code.set(ir.IRBuilder(body))
    try:
        yield list(map(Value, defined.args))
        leave(None if result == VOID else 0)
    finally:
        _code.reset(token)


def leave(result: Any = None) -> None:
    _code.get().ret_void() if result is None else _code.get().ret(constant(result).raw)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with _code.get().if_then(condition.raw):
        yield


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """Run the block for as long as the condition holds."""
    code = _code.get()
    test, body, end = (code.append_basic_block() for _ in range(3))
    code.branch(test)
    code.position_at_end(test)
    code.cbranch(condition().raw, body, end)
    code.position_at_end(body)
    yield
    code.branch(test)
    code.position_at_end(end)


def loop(stop: Any, start: Any = 0, step: Any = 1) -> Iterator[Value]:
    counter = Variable(start)
    with repeat(lambda: counter.get() < stop):
        yield (current := counter.get())
        counter.set(current + step)


def strided(start: Value, stride: Value | int, count: int) -> Iterator[Value]:
    """Addresses from one running pointer. LLVM would keep a register for each, and run out."""

    def hidden(value: Value) -> Value:
        return Value(
            _code.get().asm(ir.FunctionType(I64, [I64]), "", "=r,0", [value.raw], side_effect=True)
        )

    address = hidden(start)
    for _ in range(count):
        yield address
        address = hidden(address + stride) if isinstance(stride, Value) else address + stride


def switch(value: Value, cases: Sequence[Any]) -> Iterator[Any]:
    """The body is written once for each case, and runs for the one that equals `value`."""
    for case in cases:
        with when(value.equals(int(case))):
            yield case
