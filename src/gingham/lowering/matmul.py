"""Matrix products."""

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import boolean
from gingham.graph.expr import Expr
from gingham.graph.values import Value, contract
from gingham.lowering import operands as op
from gingham.lowering.registry import Lowering, lowering, require


def _product(left: Value, right: Value, ranks: tuple[int, int]) -> Value:
    require((left.rank, right.rank) == ranks, "these ranks")
    require(left.dtype is right.dtype and left.dtype is not boolean, "these types")
    batch = max(left.rank - 2, 0)
    rows = left.rank - 1
    shared = (*left.shape[:batch], left.shape[-1])
    require(ix.same_shape(shared, right.shape[: batch + 1]), "shapes that cannot be multiplied")
    return contract(
        (*left.shape[:-1], *right.shape[batch + 1 :]),
        left.shape[-1:],
        lambda at, step: (left[(*at[:rows], *step)], right[(*at[:batch], *step, *at[rows:])]),
    )


def _plain(name: str, ranks: tuple[int, int]) -> Lowering:
    return lowering(name)(lambda left, right: _product(left, right, ranks))


def _with_addend(name: str, ranks: tuple[int, int]) -> Lowering:
    # With beta 0 the addend is ignored, even if it is NaN; so is the product with alpha 0.
    @lowering(name, special={3: (0, 1), 4: (0, 1)})
    def add_product(addend: Value, left: Value, right: Value, beta: Expr, alpha: Expr) -> Value:
        product = _product(left, right, ranks)
        dtype = op.require_floats(addend, product)

        def scaled(factor: Expr, x: Expr) -> Expr:
            return ex.const(0, dtype) if factor.is_const(0) else factor.cast(dtype) * x

        addend = op.expand(addend, product.shape)
        return op.apply(lambda p, a: scaled(alpha, p) + scaled(beta, a), product, addend)

    return add_product


dot = _plain("dot", (1, 1))
mv = _plain("mv", (2, 1))
mm = _plain("mm", (2, 2))
bmm = _plain("bmm", (3, 3))
addmv = _with_addend("addmv", (2, 1))
addmm = _with_addend("addmm", (2, 2))
baddbmm = _with_addend("baddbmm", (3, 3))
