"""Error texts and traceback frames that the signatures of several faults share."""

MASK_SHAPE = "The shape of the mask [588] at index 0 does not match the shape of the indexed tensor [587] at index 0"
VALUE_SHAPE = "shape mismatch: value tensor of shape [8, 48] cannot be broadcast to indexing result of shape [4, 48]"
TENSOR_SIZES = "The size of tensor a (32) must match the size of tensor b (16) at non-singleton dimension 3"
OUT_OF_BOUNDS = "index 590 is out of bounds for dimension 0 with size 590"
IMAGE_TOKENS = "Image features and image tokens do not match"
IMAGE_COUNTS = f"{IMAGE_TOKENS}: tokens: 29, features: 28"
FEWER_TOKENS = f"{IMAGE_TOKENS}: tokens: 500, features: 1024"
CUT_IN_THE_PROCESSOR = "Mismatch in `image` token count between text and `input_ids`"
RECOMPUTED = "Recomputed values for the following tensors have different metadata than during the forward pass"
UNLIKE_COLLECTIVES = "op.preamble.length <= op.nbytes"
MISREAD_SIZE = "you tried to allocate ... bytes"
"""In `all_gather_object`, from a rank that has taken another collective's data for an object's size."""
TIMED_OUT = "Timed out waiting 5000ms for ... operation to complete"

IN_A_MODEL = ("modeling_",)
IN_A_ROLLOUT = ("utils.py:generate", "utils.py:_sample")
IN_THE_LOSS = ("compute_loss", "_get_per_token_logps")
IN_SCORING = ("_get_per_token_logps",)
IN_A_TRAINER = ("grpo_trainer.py", "rloo_trainer.py", "distillation_trainer.py", "online_dpo_trainer.py")
IN_AN_OFFLINE_TRAINER = ("sft_trainer.py", "dpo_trainer.py", "kto_trainer.py")
IN_POSITIONS = ("get_rope_index", "compute_3d_position_ids")
IN_A_REPLAY = ("recompute_fn", "unpack_hook")
