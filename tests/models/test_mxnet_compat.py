"""The patches that the project applies to Gluon blocks."""

import pytest

from gluon_car.models.mxnet_compat import enable_bfloat16_convolutions, mx, nn


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_bfloat16_convolution_keeps_its_bias_and_activation(use_bias, activation):
    convolution = nn.Conv2D(4, 3, use_bias=use_bias, activation=activation, prefix="conv_")
    enable_bfloat16_convolutions(convolution)
    symbol = convolution(mx.sym.var("data"))
    assert ("conv_bias" in symbol.list_arguments()) == use_bias
    assert ('"Activation"' in symbol.tojson()) == bool(activation)
    assert ('"amp_cast"' in symbol.tojson()) == (not use_bias and not activation)
