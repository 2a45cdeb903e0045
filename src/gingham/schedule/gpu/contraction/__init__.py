"""Matmul and the three convolution passes: choose a tile, on the device if the work is large."""

from collections.abc import Callable
from typing import Any

from gingham.graph import index as ix
from gingham.graph.dtypes import float32
from gingham.graph.kernel import Kernel, main_load, points
from gingham.loops.ir import Launch
from gingham.schedule.gpu.contraction.direct import DirectProduct
from gingham.schedule.gpu.contraction.matrices import MatrixProduct, takes
from gingham.schedule.gpu.contraction.staged import StagedProduct
from gingham.schedule.gpu.contraction.trial import Finish, make_trial, trial_of_unit
from gingham.schedule.gpu.quantized import by_blocks
from gingham.schedule.gpu.spec import GPUSpec
from gingham.schedule.trial import Autotuner

# Each candidate costs a compile, and less work than this is over in a fraction of a millisecond.
LEAST_TUNED_PRODUCTS = 1 << 25
MOST_CANDIDATES = 4

Template = Callable[[Kernel, GPUSpec], Any]


def schedule_contraction(
    kernel: Kernel, following: Kernel | None, gpu: GPUSpec, autotuner: Autotuner, finish: Finish
) -> list[Launch | Kernel]:
    """Schedule a product and the kernel after it, if given, some of whose work it may take."""
    reduction = kernel.reduction
    assert reduction
    templates: list[Template] = [DirectProduct if gpu.is_cpu else StagedProduct]
    if _has_matrix_unit(kernel, gpu, autotuner, finish):
        templates.insert(0, MatrixProduct)
    for template in templates:
        product = template(kernel, gpu)
        usable = [tile for tile in product.tiles() if str(tile) not in autotuner.rejected]
        tiles = {str(tile): tile for tile in usable[:MOST_CANDIDATES]}
        name = next(iter(tiles), None)
        is_large = ix.hint(points(kernel.all_axes)) >= LEAST_TUNED_PRODUCTS
        if name and is_large and reduction.body.dtype is float32:
            name = _tuned(kernel, template, tiles, gpu, autotuner, finish)
        if name:
            return list(product.schedule(tiles[name], following))
    plain = (
        by_blocks(kernel) if reduction.is_quantized else kernel.with_reduction(is_contraction=False)
    )
    return [plain, *filter(None, [following])]


def _has_matrix_unit(kernel: Kernel, gpu: GPUSpec, autotuner: Autotuner, finish: Finish) -> bool:
    """No clock has a say, since the unit rounds its sums in a way of its own."""
    unit, half = gpu.matrix_unit, kernel.term.args[0].dtype
    if not (unit and takes(kernel, unit) and MatrixProduct(kernel, gpu).tiles()):
        return False

    def candidate(plain: Kernel, _: str) -> list[Launch]:
        product = MatrixProduct(plain, gpu)
        return finish(product.schedule(product.tiles()[0]))

    return autotuner.approves(f"{unit.name}:{half}", lambda: trial_of_unit(half, candidate, finish))


def _tuned(
    kernel: Kernel,
    template: Template,
    tiles: dict[str, Any],
    gpu: GPUSpec,
    autotuner: Autotuner,
    finish: Finish,
) -> str | None:
    def candidate(plain: Kernel, name: str) -> list[Launch]:
        return finish(template(plain, gpu).schedule(tiles[name]))

    is_exact = template is not MatrixProduct
    return autotuner.best(
        _problem(kernel), [*tiles], lambda: make_trial(kernel, candidate, finish, is_exact)
    )


def _problem(kernel: Kernel) -> str:
    """The autotuner's key: each axis's extent and strides. It is the same in every process."""
    addresses = [main_load(factor)[1] for factor in kernel.term.args]
    words = []
    for axis in kernel.all_axes:
        strides = (ix.stride_along(address, axis) for address in addresses)
        steps = ",".join("?" if stride is None else str(ix.hint(stride)) for stride in strides)
        words.append(f"{ix.hint(axis.extent)}({steps})")
    types = "*".join(str(factor.dtype) for factor in kernel.term.args)
    return " ".join([types, *words[: len(kernel.axes)], "over", *words[len(kernel.axes) :]])
