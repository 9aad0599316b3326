"""MONAI's Ignite trainer, which turns each iteration's output into a list, one item a sample."""

import torch
from monai.data import DataLoader, Dataset, create_test_image_2d
from monai.engines import IterationEvents, SupervisedTrainer
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from monai.transforms import EnsureChannelFirstd

from layerscope.callbacks.ignite import attach


def monai_unet(trial):
    drawn = (create_test_image_2d(32, 32, 3, rad_max=8, num_seg_classes=1) for _ in range(40))
    data = Dataset(
        [{"image": image, "label": label} for image, label in drawn],
        EnsureChannelFirstd(["image", "label"], channel_dim="no_channel"),
    )
    model = UNet(2, 1, 1, channels=(4, 8, 16), strides=(2, 2), num_res_units=1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    trainer = SupervisedTrainer(
        torch.device("cpu"),
        max_epochs=6,
        train_data_loader=DataLoader(data, batch_size=4, shuffle=True),
        network=model,
        optimizer=optimizer,
        loss_function=DiceLoss(sigmoid=True),
    )
    trainer.add_event_handler(
        IterationEvents.LOSS_COMPLETED,
        lambda: trial.losses.append(trainer.state.output["loss"].item()),
    )
    if trial.watched:
        attach(trainer, model, optimizer)
    with trial.training(model.parameters):
        trainer.run()
