"""The types of torch, transformers and TRL that vlfix names. Only a type checker imports them."""

from typing import TYPE_CHECKING, Any, Protocol

__all__ = ["Cache", "Config", "Device", "Dtype", "Image", "Module", "Processor", "Tensor", "Trainer"]

if TYPE_CHECKING:
    from collections import deque
    from collections.abc import Callable, Iterator

    import torch
    from accelerate import Accelerator
    from PIL.Image import Image
    from torch import Tensor
    from torch import device as Device
    from torch import dtype as Dtype
    from transformers import Cache, GenerationConfig, TrainerState
    from transformers import PreTrainedConfig as Config
    from transformers import ProcessorMixin as Processor
    from trl import GRPOConfig

    class Module(torch.nn.Module):
        """Any layer or model. torch types each attribute as a tensor or a module, and a model has many others."""

        _modules: Any
        _parameters: Any
        _buffers: Any

        def modules(self, remove_duplicate: bool = True) -> "Iterator[Module]": ...
        def get_submodule(self, target: str) -> "Module": ...
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: object) -> None: ...

    class Trainer(Protocol):
        """What the fixes use of a trainer. `trainers/specs.py` says which trainers and releases have each name."""

        args: GRPOConfig
        accelerator: Accelerator
        state: TrainerState
        generation_config: GenerationConfig
        processing_class: Processor
        model: Module
        model_wrapped: Module
        is_deepspeed_enabled: bool
        is_fsdp_enabled: bool
        use_vllm: bool
        loss_type: str
        temperature: float
        max_prompt_length: int
        current_gradient_accumulation_steps: int
        chat_template_kwargs: dict[str, object]
        reward_funcs: list[Callable[..., object]]
        rollout_func: Callable[..., object] | None
        data_collator: Callable[..., object]
        train_dataset: Any
        eval_dataset: Any
        reward_weights: Tensor
        scale_rewards: str | bool
        normalize_advantages: bool
        pad_to_multiple_of: int | None
        callback_handler: object
        optimizer: object

        _logs: dict[str, deque[object] | list[object]]
        _prepare_input: Callable[[Any], Any]
        _get_last_hidden_state: Callable[..., Tensor]
        _forward_redirection: Callable[..., Tensor]

else:
    Cache = Config = Device = Dtype = Image = Module = Processor = Tensor = Trainer = object
