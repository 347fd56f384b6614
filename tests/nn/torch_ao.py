"""Compare with torch.ao's modules, for as long as torch has those."""

import pytest
from torch import nn

from tritonq import QTensor


def steps_apart(ours, theirs):
    assert (ours.scale, ours.zero_point) == (pytest.approx(theirs.q_scale()), theirs.q_zero_point())
    assert ours.codes.dtype == theirs.int_repr().dtype
    return (ours.codes.cpu().int() - theirs.int_repr().int()).abs().max()


def as_ours(x, device):
    return QTensor(x.int_repr().to(device), x.q_scale(), x.q_zero_point())


def observed(ao, module, *inputs, qconfig=None):
    model = nn.Sequential(module).eval()
    model.qconfig = qconfig or ao.default_qconfig
    ao.prepare(model, inplace=True, allow_list={type(module)})(*inputs)
    return model[0]


DEPRECATIONS = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:.*(quantize_per|reduce_range|deprecated)"
)
