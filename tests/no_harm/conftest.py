import torch

torch.set_num_threads(1)  # safe to fork
