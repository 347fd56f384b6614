import copy

import tritonq
from bench.sweep import worst_sqnr


def both(model, **options):
    return tritonq.convert(copy.deepcopy(model), **options), tritonq.convert(model, fuse=False, **options)


def kinds(model):
    """What each int8 layer fuses, by the last part of its name."""
    rows = tritonq.report(model).to_frame().query("status == 'int8'")
    return dict(zip(rows.name.str.rpartition(".")[2], rows.fusions, strict=True))


def assert_same(actual, expected, least=35):
    """In every row. A fused norm moves a few codes by a step, which a narrow random model shows at about 45 dB."""
    assert (type(actual), actual.shape, actual.dtype) == (type(expected), expected.shape, expected.dtype)
    assert actual.isfinite().all()
    assert worst_sqnr(actual.cpu(), expected.cpu()) > least
