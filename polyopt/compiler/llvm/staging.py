"""Fill a segment's stages with operands that are no array of the parameter's shape."""

from polyopt.compiler.llvm.tiles import Tiles
from polyopt.compiler.llvm.vectors import LANES, STORED, Vectors, type_of, vector
from polyopt.compiler.llvm.writer import Function
from polyopt.compiler.loops import Axes, Buffer
from polyopt.model.quantize import BLOCK, BLOCK_BYTES


def stage_index(vectors: Vectors, pointer: str, stage: str, direct: str, length: str) -> None:
    """Leave the index in the order of the lanes. Unless it is `direct`, it is on the stage."""
    f, kind = vectors.function, type_of("int32")
    with f.when(direct):
        first = vectors.counting(f.let(f"ptrtoint ptr {pointer} to i64"))
        with f.loop(0, length, LANES, [(kind, first)]) as run:
            f.do(f"store {kind} {run.values[0]}, ptr {f.element(stage, run.index, 'i32')}")
            step = vectors.constant(str(LANES), "int32")
            run.following = [vectors.apply("add", "int32", run.values[0], step)]
    with f.when(f.let(f"xor i1 {direct}, true")), f.loop(0, length, LANES) as run:
        target = f.element(stage, run.index, "i32")
        places = vectors.in_lanes(f.let(f"load {kind}, ptr {target}"), "i32")
        f.do(f"store {kind} {places}, ptr {target}")


def stage_blocks(
    vectors: Vectors, dtype: str, base: str, stage: str, start: str, length: str
) -> str:
    """Give each element its code or its scale, and return the place of the one at `start`.

    That may lie within a block, so whole blocks are copied.
    """
    f, skipped = vectors.function, vectors.function.integer("urem", start, BLOCK)
    first = f.element(base, f.integer("mul", f.integer("udiv", start, BLOCK), BLOCK_BYTES), "i8")
    with f.loop(0, f.integer("add", skipped, length), BLOCK, [("ptr", first)]) as run:
        (block,), target = run.values, f.element(stage, run.index, STORED[dtype])
        if dtype == "scale":
            scale = vectors.load_one(block, dtype)
            for lane in range(0, BLOCK, LANES):
                vectors.store(f.element(target, lane, "float"), scale, dtype, None)
        else:
            f.copy(target, block, BLOCK)
        run.following = [f.element(block, BLOCK_BYTES, "i8")]
    return f.element(stage, skipped, STORED[dtype])


def stage_broadcast(
    vectors: Vectors,
    tiles: Tiles,
    axes: Axes,
    buffer: Buffer,
    ends: tuple[str, str],
    start: str,
    length: str,
) -> None:
    """Repeat a small buffer for elements that may span rows. `ends` are it and its stage."""
    f, element, (base, stage) = vectors.function, STORED[buffer.dtype], ends
    width, stop = tiles.extents[axes[-1]], f.integer("add", start, length)
    end = f.integer("udiv", f.integer("add", stop, f.integer("sub", width, 1)), width)
    with f.loop(f.integer("udiv", start, width), end) as row:
        before = f.integer("mul", row.index, width)
        low = f.larger(before, start)
        count = f.integer("sub", f.smaller(f.integer("add", before, width), stop), low)
        index = tiles.index(row.index, tiles.extents, axes[:-1])
        index[axes[-1]] = f.integer("sub", low, before)
        source = f.element(base, tiles.flat(index, tiles.extents, buffer.axes), element)
        target = f.element(stage, f.integer("sub", low, start), element)
        if axes[-1] in buffer.axes:
            f.copy(target, source, _bytes(f, count, element))
        else:
            value = vectors.splat(f.let(f"load {element}, ptr {source}, align 1"), element)
            with f.loop(0, count, LANES) as run:  # It may write a vector too many.
                place = f.element(target, run.index, element)
                f.do(f"store {vector(element)} {value}, ptr {place}, align 1")


def _bytes(f: Function, count: str, element: str) -> str:
    return f.let(f"ptrtoint ptr {f.element('null', count, element)} to i64")
