import os

os.environ["DS_ACCELERATOR"] = "cpu"

import flash_stand_in  # noqa: F401
import torch

torch.set_num_threads(1)
