"""A diffusers UNet under Accelerate, with accumulation, clipping, warm-up and averaged weights."""

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

import layerscope

STEPS, WINDOW, BATCH = 60, 2, 8


def unet(trial):
    model = UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        layers_per_block=1,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    digits = torch.tensor(load_digits().images[: STEPS * WINDOW * BATCH, None]).float() / 8 - 1
    noising, average = DDPMScheduler(), EMAModel(model.parameters())
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=WINDOW)
    model, optimizer, loader, schedule = accelerator.prepare(
        model,
        optimizer,
        DataLoader(digits, BATCH, shuffle=True),
        get_cosine_schedule_with_warmup(optimizer, 5, STEPS),
    )
    if trial.watched:
        layerscope.watch(model)
    step_loss = 0.0
    with trial.training(model.parameters):
        for images in loader:
            noise, times = torch.randn_like(images), torch.randint(1000, (len(images),))
            with accelerator.accumulate(model):
                guess = model(noising.add_noise(images, noise, times), times).sample
                loss = torch.nn.functional.mse_loss(guess, noise)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            step_loss += loss.item() / WINDOW
            if accelerator.sync_gradients:
                average.step(model.parameters())
                trial.losses.append(step_loss)
                step_loss = 0.0
