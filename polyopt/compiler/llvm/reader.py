"""Print the code that reads tensors' addresses and layouts through DLPack's C exchange table.

Both functions hold the GIL, and take a job, which is a `Field` in each int64, and a Python list.
A tensor's record has its object, class, tag, device, rank with type, and address, and then a length
and a stride for each axis.
"""

import enum
from collections.abc import Iterator
from contextlib import contextmanager

from polyopt.compiler.llvm.writer import Function, module

MOST_AXES = 9
_OBJECT, _CLASS, _TAG, _DEVICE, _TYPE, _ADDRESS, _AXES = range(7)
RECORD_WORDS = _AXES + 2 * MOST_AXES
# The bits of a job's result. It is 0 if a tensor could not be read, or differs from its record.
DONE, NEW_ADDRESSES, NEW_PRESENCE = 1, 2, 4
_DATA, _PLACE, _RANK_AND_TYPE, _SHAPE, _STRIDES, _OFFSET = range(6)  # the words of a DLTensor


class Field(enum.IntEnum):
    RESULT = 0
    # Python's own functions and objects, and the word of an object that has its class.
    GET_ITEM, CALL, RELEASE, CLEAR_ERROR, NONE, TRUE, CLASS_WORD = range(1, 8)
    # The framework's `ExchangeTable`. A zero leaves out the test or the tag.
    DESCRIBE, TEST, INNER_WORD, TAG_WORD = range(8, 12)
    COUNT, RECORDS = 12, 13
    # By position: where its records begin, its gradient's record and address, and if it has one.
    STARTS, GRAD_RECORDS, ADDRESSES, PRESENT = range(14, 18)


class _Reader:
    """A function that leaves early, with a result of 0, as soon as a tensor is not as expected."""

    def __init__(self, name: str, recording: bool) -> None:
        self.f = f = Function(f"@{name}(ptr %job, ptr %list)")
        self._recording, self._early = recording, ""
        self._described = f.let("alloca [6 x i64]")
        self._result = f.let("alloca i64")

    @contextmanager
    def body(self) -> Iterator[None]:
        f = self.f
        self.store("%job", Field.RESULT, "0")
        self.store(self._result, 0, str(DONE))
        with f.forever() as self._early:
            yield
            self.store("%job", Field.RESULT, f.field(self._result, 0))
            f.do("ret void")
        f.do(f"call void {self.pointer(Field.CLEAR_ERROR)}()")

    def number(self, field: Field) -> str:
        return self.f.field("%job", int(field))

    def pointer(self, field: Field) -> str:
        return self.f.field("%job", int(field), "ptr")

    def store(self, table: str, index: str | int, value: str, kind: str = "i64") -> None:
        place = self.f.element(table, index if isinstance(index, str) else int(index), kind)
        self.f.do(f"store {kind} {value}, ptr {place}")

    def replace(self, table: str, index: str, value: str, kind: str, bit: int) -> None:
        """Store a value, and set a bit of the result if it is new."""
        f = self.f
        before = f.let(f"load {kind}, ptr {f.element(table, index, kind)}")
        with f.when(f.let(f"icmp ne {kind} {before}, {value}")):
            self.store(table, index, value, kind)
            self.store(self._result, 0, f.integer("or", f.field(self._result, 0), bit))

    def item(self, index: str) -> str:
        return self.f.let(f"call ptr {self.pointer(Field.GET_ITEM)}(ptr %list, i64 {index})")

    def record(self, table: Field, index: str) -> str:
        return self.f.element(self.pointer(table), self.f.integer("mul", index, RECORD_WORDS))

    def expect(self, record: str, word: str | int, value: str) -> None:
        if self._recording:
            self.store(record, word, value)
        else:
            self.leave_if(self.f.integer("icmp ne", self.f.field(record, word), value))

    def leave_if(self, condition: str) -> None:
        self.f.leave_if(condition, self._early)

    def visit(self, tensor: str, record: str) -> str:
        """Record or compare all but a tensor's address, and return that.

        The class comes first, since nothing else may be asked of an object that is no tensor.
        """
        f = self.f
        self.expect(record, _CLASS, f.field(tensor, self.number(Field.CLASS_WORD)))
        with f.when(f.integer("icmp ne", self.number(Field.INNER_WORD), 0)):
            inner = f.field(tensor, self.number(Field.INNER_WORD), "ptr")
            self.expect(record, _TAG, f.field(inner, self.number(Field.TAG_WORD)))
        with f.when(f.integer("icmp ne", self.number(Field.TEST), 0)):
            call, test = self.pointer(Field.CALL), self.pointer(Field.TEST)
            answer = f.let(f"call ptr (ptr, ...) {call}(ptr {test}, ptr {tensor}, ptr null)")
            f.do(f"call void {self.pointer(Field.RELEASE)}(ptr {answer})")
            self.leave_if(f.let(f"icmp ne ptr {answer}, {self.pointer(Field.TRUE)}"))
        described = self._described
        failed = f.let(f"call i32 {self.pointer(Field.DESCRIBE)}(ptr {tensor}, ptr {described})")
        self.leave_if(f.let(f"icmp ne i32 {failed}, 0"))
        self.expect(record, _DEVICE, f.field(described, _PLACE))
        self.expect(record, _TYPE, f.field(described, _RANK_AND_TYPE))
        rank = f.let(f"zext i32 {f.field(described, _RANK_AND_TYPE, 'i32')} to i64")
        self.leave_if(f.integer("icmp ugt", rank, MOST_AXES))
        with f.loop(0, rank) as axis:
            first = f.integer("add", f.integer("mul", axis.index, 2), _AXES)
            for offset, word in enumerate((_SHAPE, _STRIDES)):
                number = f.field(f.field(described, word, "ptr"), axis.index)
                self.expect(record, f.integer("add", first, offset), number)
        return f.integer("add", f.field(described, _DATA), f.field(described, _OFFSET))


def _recorder(name: str) -> Function:
    """Write a record for each tensor of the list."""
    reader = _Reader(name, recording=True)
    f = reader.f
    with reader.body(), f.loop(0, reader.number(Field.COUNT)) as loop:
        tensor, record = reader.item(loop.index), reader.record(Field.RECORDS, loop.index)
        reader.store(record, _OBJECT, tensor, "ptr")
        reader.expect(record, _ADDRESS, reader.visit(tensor, record))
    return f


def _comparer(name: str) -> Function:
    """Check each gradient of the list with the tensors of its position, and note its address.

    Given None for the list, check the tensors of all positions.
    """
    reader = _Reader(name, recording=False)
    f, none = reader.f, reader.pointer(Field.NONE)

    def compare_tensors(start: str | int, stop: str) -> None:
        starts = reader.pointer(Field.STARTS)
        with f.loop(f.field(starts, start), f.field(starts, stop)) as each:
            record = reader.record(Field.RECORDS, each.index)
            reader.expect(record, _ADDRESS, reader.visit(f.field(record, _OBJECT, "ptr"), record))

    with reader.body():
        count, addresses = reader.number(Field.COUNT), reader.pointer(Field.ADDRESSES)
        with f.when(f.let(f"icmp eq ptr %list, {none}")):
            compare_tensors(0, count)
        with f.when(f.let(f"icmp ne ptr %list, {none}")), f.loop(0, count) as loop:
            at, grad = loop.index, reader.item(loop.index)
            present = f.let(f"icmp ne ptr {grad}, {none}")
            flag = f.let(f"zext i1 {present} to i8")
            reader.replace(reader.pointer(Field.PRESENT), at, flag, "i8", NEW_PRESENCE)
            with f.when(f.let(f"xor i1 {present}, true")):
                reader.replace(addresses, at, "0", "i64", NEW_ADDRESSES)
            with f.when(present):
                record = reader.record(Field.GRAD_RECORDS, at)
                address = reader.visit(grad, record)
                # A gradient may move, but it may not lose its memory.
                freed = [f.integer("icmp eq", x, 0) for x in (address, f.field(record, _ADDRESS))]
                reader.leave_if(f.let(f"xor i1 {freed[0]}, {freed[1]}"))
                reader.replace(addresses, at, address, "i64", NEW_ADDRESSES)
                compare_tensors(at, f.integer("add", at, 1))
    return f


def print_reader(record: str, compare: str) -> str:
    """Return the module, whose two functions have these names."""
    return module([_recorder(record), _comparer(compare)])
