"""Instructions that move elements to places that data chooses."""

from collections.abc import Sequence

from tremula._engine import DType
from tremula.core.values import Value, where
from tremula.tensorflow.hlo.counting import known_integer
from tremula.tensorflow.hlo.importer import Importer, lowers
from tremula.tensorflow.hlo.module import Instruction
from tremula.tensorflow.hlo.reductions import reducer_of


def _start(op: Instruction, k: int, given: Value, room: int) -> Value | int:
    known = known_integer(op.operands[k]) if room else 0
    return (
        given.to(DType.i64).at_least(0).at_most(room) if known is None else min(max(known, 0), room)
    )


@lowers("dynamic-slice")
def dynamic_slice(importer: Importer, op: Instruction, x: Value, *starts: Value) -> Value:
    for axis, count in enumerate(op.shape):
        start = _start(op, 1 + axis, starts[axis], x.shape[axis] - count)
        if isinstance(start, int):
            x = x.narrow(axis, start, count)
        else:
            x = x.take(axis, importer.arange(count) + start)
    return x


@lowers("dynamic-update-slice")
def dynamic_update(
    importer: Importer, op: Instruction, x: Value, update: Value | None, *starts: Value
) -> Value:
    if update is None:
        return x
    inside = importer.full((), 1, DType.bool)
    for axis, (extent, count) in enumerate(zip(x.shape, update.shape)):
        if count == extent:
            continue
        within = importer.arange(extent) - _start(op, 2 + axis, starts[axis], extent - count)
        inside &= ((within >= 0) & (within < count)).along(axis, x.rank)
        update = update.take(axis, within) if count > 1 else update
    return where(inside, update, x)


class _Places:
    """Where a gather's or scatter's slices lie, with the indexed axes joined into one in front."""

    def __init__(
        self,
        importer: Importer,
        x: Value,
        indices: Value,
        vector_axis: int,
        indexed: Sequence[int],
        batched: Sequence[tuple[int, int]],  # an axis of x, and that of the indices
        sizes: Sequence[int],
    ) -> None:
        if vector_axis == indices.rank:
            indices = indices.unsqueeze(-1)
        indices = indices.move_axis(vector_axis, -1)
        self.batch = indices.shape[:-1]
        starts = {
            axis: indices.narrow(-1, k, 1).reshape(self.batch) for k, axis in enumerate(indexed)
        }
        self.given = [(start, x.shape[axis] - sizes[axis]) for axis, start in starts.items()]
        for axis, own in batched:
            starts[axis] = importer.positions(self.batch, own - (own > vector_axis))
        front = sorted(starts)
        self.order = front + [a for a in range(x.rank) if a not in starts]
        rows = importer.full(self.batch, 0, DType.i64)
        for k, axis in enumerate(front):
            start = starts[axis].to(DType.i64).at_least(0).at_most(x.shape[axis] - sizes[axis])
            start = start.reshape([*self.batch, *[1] * (k + 1)]) + importer.arange(sizes[axis])
            rows = rows.unsqueeze(-1) * x.shape[axis] + start
        self.rows = rows  # shaped as the batch, and then as the slice along the axes in front
        self.table = x.permute(self.order).reshape(
            [-1, *(x.shape[a] for a in self.order[len(front) :])]
        )
        self.rest = [sizes[a] for a in self.order[len(front) :]]


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@lowers("gather")
def gather(importer: Importer, op: Instruction, x: Value, indices: Value) -> Value:
    numbers, sizes = op.proto.gather_dimension_numbers, op.proto.gather_slice_sizes
    batched = list(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    places = _Places(
        importer, x, indices, numbers.index_vector_dim, numbers.start_index_map, batched, sizes
    )
    if "Gather" in op.proto.metadata.op_type:  # XLA would clamp them
        for start, last in places.given:
            start.check_range(last + 1, f"Index {{}} is not in [0, {last + 1}).")
    table = places.table
    table = table.slice([0] * table.rank, [1] * table.rank, [table.shape[0], *places.rest])
    count = len(places.batch)
    slices = table.take(0, places.rows)
    slices = slices.permute([*range(count), *(count + a for a in _inverse(places.order))])
    offsets = list(numbers.offset_dims)
    order = [a for a in range(len(op.shape)) if a not in offsets] + offsets
    return slices.reshape([op.shape[a] for a in order]).permute(_inverse(order))


@lowers("scatter")
def scatter(importer: Importer, op: Instruction, x: Value, *rest: Value | None) -> Value:
    if len(rest) != 2:
        raise importer.refusal(op, "a scatter into several arrays")
    indices, updates = rest
    if indices is None or updates is None:
        return x
    numbers = op.proto.scatter_dimension_numbers
    reducer, windows = reducer_of(importer, op), list(numbers.update_window_dims)
    extents = iter(updates.shape[a] for a in windows)
    unit = {*numbers.inserted_window_dims, *numbers.input_batching_dims}
    sizes = [1 if a in unit else next(extents) for a in range(x.rank)]
    batched = list(zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims))
    indexed = numbers.scatter_dims_to_operand_dims
    x, updates = (v if reducer == "replace" else v.widened() for v in (x, updates))
    places = _Places(importer, x, indices, numbers.index_vector_dim, indexed, batched, sizes)
    table, rows, count = places.table, places.rows, len(places.batch)
    if tuple(places.rest) != table.shape[1:]:
        raise importer.refusal(op, "a scatter of partial rows")
    updates = updates.permute([a for a in range(updates.rank) if a not in windows] + windows)
    updates = updates.reshape([*places.batch, *sizes])
    updates = updates.permute([*range(count), *(count + a for a in places.order)])
    updates = updates.reshape([-1, *places.rest])

    # What is out of range is dropped: it adds nothing, or goes to a spare row.
    fits = importer.full(places.batch, 1, DType.bool)
    for start, last in places.given:
        fits &= (start >= 0) & (start <= last)
    fits = fits.reshape([*fits.shape, *[1] * (rows.rank - count)]).broadcast_to(rows.shape)
    length = table.shape[0]
    if reducer == "sum":
        updates = where(fits.along(0, updates.rank), updates, 0)
    else:
        table, rows = table.pad_axis(0, 0, length + 1), where(fits, rows, length)
    table = table.scatter(
        0, rows.along(0, table.rank).broadcast_to(updates.shape), updates, reducer
    )
    table = table.narrow(0, 0, length).reshape([x.shape[a] for a in places.order])
    return table.permute(_inverse(places.order))
