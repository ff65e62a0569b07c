"""A pretrained ResNet-18 gives torch's logits when flashpool does its pooling. Needs timm."""

import timm
import torch

import flashpool

model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
images = torch.randn(4, 3, 224, 224)

with torch.no_grad():
    expected = model(images)
    logits = flashpool.convert(model)(images)
    print(flashpool.profile(model, images))

torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
print(f"largest difference in the logits: {(logits - expected).abs().max():.1e}")
