"""One training step of ResNet-50 has the same gradients under `flashpool.patch()`. Needs timm."""

import timm
import torch

import flashpool

# In float64, since batch normalisation magnifies the last bit of a float32 mean.
device = "cuda" if torch.cuda.is_available() else "cpu"
model = timm.create_model("resnet50", zero_init_last=False).to(device, torch.float64)
images = torch.randn(8, 3, 128, 128, device=device, dtype=torch.float64)
labels = torch.randint(1000, (8,), device=device)


def gradients():
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    return torch.autograd.grad(loss, list(model.parameters()))


expected = gradients()
with flashpool.patch():
    actual = gradients()

torch.testing.assert_close(actual, expected)
print(f"all {len(actual)} gradients match on {device}")
