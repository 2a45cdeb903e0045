"""Why each entry that is not compiled is not. An entry with no reason here fails the tests."""

import re

from gingham.survey.opinfo import DIFFERS, FALLS_BACK, RAISES

# (outcome, entries, reason)
_REASONS = [
    (FALLS_BACK, r"chalf", "Complex halves, which the CPU hardly has either"),
    (
        FALLS_BACK,
        r"linalg\.(cholesky\w*|cond|det|eig\w*|householder_product|inv\w*|ldl_\w+|lstsq.*|lu\w*"
        r"|matrix_(norm|power|rank.*)|norm.*|pinv.*|qr|slogdet|solve\w*|svd\w*|tensor(inv|solve))"
        r"|cholesky\w*|geqrf|logdet|lu\w*|matrix_exp|norm\.nuc|ormqr|pinverse|qr"
        r"|svd|\w+_lowrank|triangular_solve",
        "Factorisations, which pivot or iterate, and which LAPACK does well",
    ),
    (
        FALLS_BACK,
        r"_segment_reduce\.\w+|hash_tensor|histogram(dd)?|unique(_consecutive)?",
        "Seldom in a training step. `unique` falls back only with `dim`",
    ),
    (
        DIFFERS,
        r"(nn\.functional\.|native_|_native_|_)(batch|layer|group)_norm\w*|nn\.functional\.normalize"
        r"|corrcoef|nn\.functional\.cosine_similarity",
        "In some sample a gradient cancels to nearly zero, and both sides give rounding noise. "
        "The device is within 1e-5 of the CPU's float64",
    ),
    (
        FALLS_BACK,
        r"sparse\.[\w.]+|to_sparse",
        "Sparse ops, other than products with a dense matrix",
    ),
    (RAISES, r"jiterator_\w+", "They compile CUDA source, and raise the same error on the CPU"),
]


_COMPLEX_REASONS = [
    (
        FALLS_BACK,
        r"a(sin|cos|tan)h?|(masked\.)?(cum)?prod|(linalg\.)?cross|linalg\.vander|eye|float_power|sinc"
        r"|logaddexp|logcumsumexp|logspace.*|renorm|(var|std)_mean.*|nn\.functional\.silu\.complex",
        "In complex64 only: seldom used on complex numbers",
    ),
    (DIFFERS, "cov", "In complex64 only: a gradient cancels to rounding noise on both sides"),
]


def reason_for(name, outcome, is_complex=False):
    reasons = _REASONS + _COMPLEX_REASONS * is_complex
    found = (text for kind, names, text in reasons if kind == outcome and re.fullmatch(names, name))
    return next(found, None)
