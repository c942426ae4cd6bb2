import torch
from hypothesis import given
from hypothesis import strategies as st

from SpineSynthLib.synthesis.winograd import WinogradConv3d


@given(
    st.integers(1, 3),
    st.tuples(st.integers(1, 20), st.integers(1, 5), st.integers(1, 5)),
    st.sampled_from([1, 3]),
    st.booleans(),
)
def test_winograd_convolution_and_its_gradients_equal_direct_convolution(batch_size, shape, x_taps, is_residual):
    torch.manual_seed(0)
    layer, features = WinogradConv3d(3, 3 if is_residual else 4, x_taps), torch.randn(batch_size, 3, *shape)
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, -0.1, 0.1)
    unrectified = torch.conv3d(features.requires_grad_(), layer.weight, layer.bias, padding=(1, 1, x_taps // 2))
    unrectified = unrectified + features if is_residual else unrectified
    expected = unrectified.relu() if is_residual else unrectified
    with torch.inference_mode():
        torch.testing.assert_close(
            layer(features, add_input=is_residual, apply_relu=is_residual), expected, atol=1e-4, rtol=0
        )
    actual = layer(features, add_input=is_residual, apply_relu=is_residual)
    # Rounding decides whether an output near zero is rectified, so those get no gradient.
    output_gradient = torch.randn_like(expected) * (unrectified.abs() > 1e-3)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(output, [features, layer.weight, layer.bias], output_gradient)
        for output in (actual, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=2e-3, rtol=0)
