"""A small writer of LLVM IR text."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Loop:
    """A loop's index and carried values. The body sets `following` to their next values."""

    index: str
    values: list[str]
    following: list[str] = field(default_factory=list)


class Function:
    """One function. Integers are i64 throughout."""

    def __init__(self, signature: str) -> None:
        self._signature = signature
        self._lines = ["entry:"]
        self._block = "entry"
        self._numbers = itertools.count()
        self._declarations: set[str] = set()

    def _name(self) -> str:
        return f"v{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def let(self, instruction: str) -> str:
        name = f"%{self._name()}"
        self.do(f"{name} = {instruction}")
        return name

    def integer(self, op: str, left: str | int, right: str | int) -> str:
        return self.let(f"{op} i64 {left}, {right}")

    def smaller(self, left: str | int, right: str | int) -> str:
        return self.call("i64", "llvm.smin.i64", ("i64", left), ("i64", right))

    def larger(self, left: str | int, right: str | int) -> str:
        return self.call("i64", "llvm.smax.i64", ("i64", left), ("i64", right))

    def choose(self, condition: str, chosen: str | int, other: str | int, kind: str = "i64") -> str:
        return self.let(f"select i1 {condition}, {kind} {chosen}, {kind} {other}")

    def copy(self, target: str, source: str, size: str | int) -> None:
        ends = ("ptr", target), ("ptr", source)
        self.call("void", "llvm.memcpy.p0.p0.i64", *ends, ("i64", size), ("i1", "false"))

    def prefetch(self, pointer: str) -> None:
        hints = ("i32", 0), ("i32", 3), ("i32", 1)  # to read, into L1, as data
        self.call("void", "llvm.prefetch.p0", ("ptr", pointer), *hints)

    def element(self, pointer: str, index: str | int, kind: str = "i64") -> str:
        return self.let(f"getelementptr {kind}, ptr {pointer}, i64 {index}")

    def field(self, pointer: str, index: str | int, kind: str = "i64") -> str:
        """Load from a table of 8-byte entries."""
        return self.let(f"load {kind}, ptr {self.element(pointer, index)}")

    def call(self, result: str, name: str, *arguments: tuple[str, str | int]) -> str:
        kinds = ", ".join(kind for kind, _ in arguments)
        self._declarations.add(f"declare {result} @{name}({kinds})")
        text = f"call {result} @{name}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
        if result != "void":
            return self.let(text)
        self.do(text)
        return ""

    def _enter(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        body, after = self._name(), self._name()
        self.do(f"br i1 {condition}, label %{body}, label %{after}")
        self._enter(body)
        yield
        self.do(f"br label %{after}")
        self._enter(after)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """Repeat the body. It yields the label that `leave_if` needs."""
        head, after = self._name(), self._name()
        self.do(f"br label %{head}")
        self._enter(head)
        yield after
        self.do(f"br label %{head}")
        self._enter(after)

    def leave_if(self, condition: str, label: str) -> None:
        rest = self._name()
        self.do(f"br i1 {condition}, label %{label}, label %{rest}")
        self._enter(rest)

    @contextmanager
    def loop(
        self,
        start: str | int,
        stop: str | int,
        step: int = 1,
        carried: Sequence[tuple[str, str]] = (),
    ) -> Iterator[Loop]:
        """Count upwards. `carried` holds types and first values; `values` outlive the loop."""
        before = self._block
        firsts = [("i64", start), *carried]
        names = [f"%{self._name()}" for _ in firsts]
        loop = Loop(names[0], names[1:])
        with self.forever() as after:
            head = len(self._lines)
            self.leave_if(self.integer("icmp sge", loop.index, stop), after)
            yield loop
            following = [self.integer("add", loop.index, step), *loop.following]
            self._lines[head:head] = [
                f"  {name} = phi {kind} [{first}, %{before}], [{then}, %{self._block}]"
                for name, (kind, first), then in zip(names, firsts, following, strict=True)
            ]

    def text(self) -> str:
        body = "\n".join(self._lines)
        return f"define void {self._signature} nounwind {{\n{body}\n  ret void\n}}"


def module(functions: Sequence[Function]) -> str:
    """Return the text of a module."""
    declarations = sorted(set[str]().union(*(function._declarations for function in functions)))
    return "\n".join([*declarations, *(function.text() for function in functions)])
