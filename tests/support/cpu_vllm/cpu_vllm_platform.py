"""vLLM's own CPU platform, for a wheel that was compiled for CUDA."""

from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has none for a CPU."""

    @classmethod
    def check_and_update_config(cls, config):
        from vllm.config import CompilationMode

        config.parallel_config.worker_cls = "cpu_vllm_worker.Worker"
        config.compilation_config.mode = CompilationMode.NONE
        config.compilation_config.custom_ops = ["none"]
        config.weight_transfer_config = None  # it needs NCCL
        super().check_and_update_config(config)
        config.cache_config.kv_cache_memory_bytes = 256 << 20
