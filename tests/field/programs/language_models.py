"""Loops of our own, in the styles of nanoGPT and torchtitan."""

import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import layerscope

STEPS, TOKENS, LENGTH, WIDTH = 100, 32, 16, 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(TOKENS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, TOKENS, bias=False)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places(torch.arange(LENGTH))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class TiedWithLoss(Decoder):
    def __init__(self):
        super().__init__()
        self.head.weight = self.tokens.weight

    def forward(self, tokens, targets):
        logits = super().forward(tokens)
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def batch():
    """Each token is one or two above the one before it."""
    text = (torch.randint(TOKENS, (8, 1)) + torch.randint(1, 3, (8, LENGTH + 1)).cumsum(1)) % TOKENS
    return text[:, :-1].contiguous(), text[:, 1:].contiguous()


def warm_up_and_decay(step):
    return min((step + 1) / 10, 0.55 + 0.45 * math.cos(math.pi * step / STEPS))


def nanogpt(trial):
    """Compiled whole, with accumulation, a scaler that is off, and evaluation now and then."""
    torch.use_deterministic_algorithms(True)  # for the embeddings' compiled backward pass
    model, window = TiedWithLoss(), 3
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    model = torch.compile(model)
    if trial.watched:
        layerscope.watch(model)
    with trial.training(model.parameters):
        for step in range(STEPS):
            for group in optimizer.param_groups:
                group["lr"] = 3e-3 * warm_up_and_decay(step)
            if step % 40 == 0:
                with torch.no_grad():
                    model.eval()(*batch())
                model.train()
            step_loss = 0.0
            for _ in range(window):
                _, loss = model(*batch())
                scaler.scale(loss / window).backward()
                step_loss += loss.item() / window
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=True)
            trial.losses.append(step_loss)
            if step == 0:
                trial.restart_clock()


def torchtitan(trial):
    """FSDP2 on two ranks, with blocks compiled one by one, and clipping in two calls."""
    dist.init_process_group("gloo")
    model = Decoder()
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, fullgraph=True)
        fully_shard(model.blocks[index])
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_and_decay)
    torch.manual_seed(dist.get_rank())
    if trial.watched:
        layerscope.watch(model)
    with trial.training(model.parameters):
        for step in range(STEPS):
            tokens, targets = batch()
            optimizer.zero_grad()
            loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
            loss.backward()
            norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
            torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm.full_tensor())
            optimizer.step()
            schedule.step()
            summed = loss.detach().clone()
            dist.all_reduce(summed)
            trial.losses.append(summed.item() / dist.get_world_size())
            if step == 0:
                trial.restart_clock()
    dist.destroy_process_group()
