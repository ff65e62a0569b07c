"""Two gloo ranks on loopback."""

import os

import torch
import torch.distributed as dist
import torch.multiprocessing
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import flashpool as fp


def test_ddp_and_dtensor(tmp_path):
    torch.multiprocessing.spawn(rank_main, (f"file://{tmp_path}/store",), nprocs=2)


def rank_main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    torch.manual_seed(0)
    check_ddp(rank)
    check_dtensor(dist.init_device_mesh("cpu", (2,)))
    dist.destroy_process_group()


def check_ddp(rank):
    model, batch = nn.Sequential(nn.Conv2d(1, 4, 3), nn.MaxPool2d(3, 2)), torch.randn(4, 1, 12, 12)
    expected = torch.autograd.grad(model(batch).square().mean(), model[0].weight)[0]
    parallel = nn.parallel.DistributedDataParallel(fp.convert(model))
    parallel(batch.chunk(2)[rank]).square().mean().backward()
    torch.testing.assert_close(model[0].weight.grad, expected)


def check_dtensor(mesh):
    whole = torch.randn(3, 5, 8, 8, requires_grad=True)  # so that the shards are uneven
    expected = F.max_pool2d(whole, 3, 2, 1, return_indices=True)
    (gradient,) = torch.autograd.grad(expected[0].square().sum() / 2, whole)
    for placement in (Shard(0), Shard(1), Shard(2), Replicate()):
        input = distribute_tensor(whole.detach(), mesh, [placement]).requires_grad_()
        with CommDebugMode() as communication:
            output, indices = fp.max_pool2d(input, 3, 2, 1, return_indices=True)
            (actual_gradient,) = torch.autograd.grad(output, input, output.detach())
            unpooled = fp.max_unpool2d(output, indices, 3, 2, 1, (8, 8))
        assert (communication.get_total_counts() == 0) == (placement != Shard(2)), (
            communication.get_comm_counts()
        )
        actual = [each.full_tensor() for each in (output, indices, actual_gradient, unpooled)]
        torch.testing.assert_close(
            actual, [*expected, gradient, F.max_unpool2d(*expected, 3, 2, 1, (8, 8))]
        )
    halves = DTensor.from_local(whole.detach() / 2, mesh, [Partial()])
    with fp.patch():
        torch.testing.assert_close(
            F.max_pool2d(halves, 3, 2, 1).full_tensor(), expected[0].detach()
        )
