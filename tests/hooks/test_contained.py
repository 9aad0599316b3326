import torch
from torch import distributed, nn

from layerscope import effective_receptive_field


class InstallsHooks(nn.Sequential):
    """Records its layers' outputs as Transformers does."""

    def forward(self, x):
        if not hasattr(self, "installed"):
            self.installed = self[0].register_forward_hook(lambda *call: call[2] * 2)
        return super().forward(x)


def test_hooks_that_a_model_installs_in_itself_are_taken_back_with_their_flag():
    model, x = InstallsHooks(nn.Conv2d(1, 1, 3)), torch.randn(2, 1, 6, 6)
    wanted = 2 * model[0](x)
    effective_receptive_field(model, x)
    assert torch.equal(model(x), wanted)


def test_ddp_is_never_called_at_the_top_or_inside():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(nn.Conv2d(1, 1, 3))
        x, calls = torch.randn(2, 1, 6, 6), []
        original = wrapped._pre_forward
        wrapped._pre_forward = lambda *args: calls.append(1) or original(*args)
        for model in (wrapped, nn.Sequential(wrapped)):
            assert effective_receptive_field(model, x).support == (3, 3)
        assert not calls
        wrapped(x).sum().backward()
        assert calls == [1]
        assert wrapped.module.weight.grad is not None
    finally:
        distributed.destroy_process_group()
