import pytest
from hypothesis import given, settings

from tests.backends.layers import assert_matches_the_reference, convolutions, linear_layers
from tritonq import backends

pytestmark = pytest.mark.usefixtures("poisoned")


@settings(max_examples=40)
@given(case=linear_layers(100) | convolutions(34))
def test_any_layer_matches_the_reference(kernel_device, case):
    assert_matches_the_reference(backends.select(kernel_device), case, lambda tensor: tensor.to(kernel_device))
