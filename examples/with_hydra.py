"""Train a CNN on handwritten digits with Hydra and Lightning.

python examples/with_hydra.py '+layerscope=[gradients,weights,erf,memory,graph]'
python examples/with_hydra.py +layerscope=default callbacks.gradients.every_n_steps=10
"""

import hydra
import lightning.pytorch as pl
from digits import loaders
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.loggers import TensorBoardLogger
from omegaconf import DictConfig
from with_lightning import Classifier


@hydra.main(config_path="configs", config_name="train", version_base="1.3")
def main(config: DictConfig) -> None:
    pl.seed_everything(0)
    folder = HydraConfig.get().runtime.output_dir
    trainer = pl.Trainer(
        callbacks=[hydra.utils.instantiate(entry) for entry in config.callbacks.values()],
        logger=TensorBoardLogger(folder, name="", version=""),
        max_epochs=config.epochs,
        log_every_n_steps=10,
        devices=1,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier(config.lr), *loaders())
    print(f"Open the result with: tensorboard --logdir {folder}")


if __name__ == "__main__":
    main()
