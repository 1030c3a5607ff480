"""The kinds of cell. Each is a module that runs inside a stack, and has three functions.

`warm_up()` makes the imports that every fork needs. `process_of(subject)` is equal for the subjects that may share a
process. `cells(subject, sides)` runs one task.
"""

SETUP, PROBES, STEPS, WEIGHTS, RUNS, DEVICE = "setup", "probes", "steps", "weights", "generated", "device"
POPULAR = {
    "qwen2_5_vl": "Qwen2.5-VL",
    "qwen3_vl": "Qwen3-VL",
    "qwen3_5": "Qwen3.5",
    "gemma3": "Gemma 3",
    "gemma4": "Gemma 4",
    "smolvlm": "SmolVLM",
    "internvl": "InternVL",
    "llava": "LLaVA",
}
"""These families take every part of the census, on each of its stacks."""
ON_EVERY_MINOR_RELEASE = (*POPULAR, "mistral3", "qwen3_vl_moe")
