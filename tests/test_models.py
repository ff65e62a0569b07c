"""Real architectures, where timm and torchvision are installed."""

import copy

import pytest
import torch

import flashpool as fp

timm, torchvision = pytest.importorskip("timm"), pytest.importorskip("torchvision")

TORCHVISION = [
    "resnet18",
    "vgg11",
    "squeezenet1_1",
    "densenet121",
    "shufflenet_v2_x0_5",
    "mobilenet_v3_small",
]
TIMM = [
    "inception_v3",
    "poolformer_s12",
    "resnetblur18",
    "resnetv2_50x1_bit",
    "resnest14d",
    "legacy_seresnet18",
]


@pytest.mark.parametrize("name", TORCHVISION + TIMM)
def test_outputs_and_gradients_match_under_convert_and_patch(hardware, name):
    def results(model):
        output = model(input)
        return output, *torch.autograd.grad(
            output.square().sum(), [input, next(model.parameters())]
        )

    torch.manual_seed(0)
    model = timm.create_model(name) if name in TIMM else torchvision.models.get_model(name)
    model = model.to(hardware.device, torch.float64).eval()
    input = torch.randn(
        2, 3, 96, 96, dtype=torch.float64, device=hardware.device, requires_grad=True
    )
    expected = results(model)
    torch.testing.assert_close(results(fp.convert(copy.deepcopy(model))), expected)
    with fp.patch():
        torch.testing.assert_close(results(model), expected)
    assert hardware.launched
