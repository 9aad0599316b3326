"""Tiny transformers and mixtures of experts, and one watched step of them."""

import torch
import transformers
from torch import nn

import layerscope
from tests.support.memory_sink import MemorySink

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.4,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0),
}


def hugging_face(kind, attention="sdpa", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **options})
    return transformers.AutoModel.from_config(config, attn_implementation=attention).train()


def one_step(model, loss_of, probes):
    """`loss_of()` may return several losses, as in accumulation. Returns the sink."""
    sink = MemorySink()
    with layerscope.watch(model, probes=probes, sinks=[sink]) as monitor:
        losses = loss_of()
        for loss in [losses] if isinstance(losses, torch.Tensor) else losses:
            loss.backward()
        monitor.step()
    return sink


def values(sink, kind, step=0):
    """The scalars `<kind>/<name>` by name."""
    tags = sorted(tag for tag in sink.tags() if tag.startswith(f"{kind}/"))
    return {tag.partition("/")[2]: sink.scalars(tag)[step] for tag in tags}


class Mixture(nn.Module):
    def __init__(self, width=8, experts=8, k=2):
        super().__init__()
        self.gate, self.k = nn.Linear(width, experts), k
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(experts))

    def forward(self, x):
        scores = self.gate(x).softmax(-1)
        weights, chosen = scores.topk(self.k)
        self.confidence = scores.max(dim=-1).values.mean().detach()
        outputs = torch.stack([expert(x) for expert in self.experts], -2)
        picked = outputs.take_along_dim(chosen.unsqueeze(-1), -2)
        return (weights.unsqueeze(-1) * picked).sum(-2)


class Block(nn.Module):
    """Nothing in its name says that it attends."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.qkv, self.moe, self.dropout = nn.Linear(8, 24), Mixture(), dropout

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(
            *heads, dropout_p=self.dropout, is_causal=True
        )
        x = x + attended.transpose(1, 2).flatten(2)
        return x + self.moe(x)


class Net(nn.Module):
    """Takes (batch, length, 8), and gives three classes. `call(block, x)` runs a block."""

    def __init__(self, call=nn.Module.__call__, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.stem, self.head, self.call = nn.Linear(8, 8), nn.Linear(8, 3), call

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x.mean(1))


def peak_and_entropy(logits):
    """By the formula, in float64. A row with no key is left out."""
    logits = logits.detach().double()
    rows = logits[logits.amax(-1) > -1e4 + 1e3]
    weights = (rows - rows.amax(-1, keepdim=True)).exp()
    weights /= weights.sum(-1, keepdim=True)
    entropies = -(weights * weights.log()).nan_to_num().sum(-1)
    return rows.max().item(), entropies.mean().item()


def truth_of(net, x):
    """What the probes should write for a `Net`, worked out in float64 and by tag."""
    found = {}
    x = nn.functional.linear(x.double(), net.stem.weight.double(), net.stem.bias.double())
    for index, original in enumerate(net.blocks):
        block = Block().double()
        block.load_state_dict(original.state_dict())
        q, k, v = block.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        logits = q @ k.mT / 2 + torch.full((x.size(1),) * 2, -torch.inf).triu(1)
        x = x + (logits.softmax(-1) @ v).transpose(1, 2).flatten(2)
        counts = block.moe.gate(x).argsort(-1)[..., -2:].flatten().bincount(minlength=8)
        x = x + block.moe(x)
        peak, entropy = peak_and_entropy(logits)
        found[f"attention_max_logit/blocks.{index}"] = peak
        found[f"attention_entropy/blocks.{index}"] = entropy
        found[f"router_max_share/blocks.{index}.moe.gate"] = counts.max().item() / x[..., 0].numel()
        found[f"activation_std/blocks.{index}"] = x.std(correction=0).item()
    return found
