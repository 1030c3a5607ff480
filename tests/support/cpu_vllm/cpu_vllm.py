"""The entry point by which vLLM finds the stand-in for its device gate. It must not import vLLM."""


def platform():
    return "cpu_vllm_platform.Platform"
