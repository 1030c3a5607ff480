"""Starts two ranks and a child under `VLFIX=1`, as each launcher does."""

WORKER = """
import multiprocessing, os, pathlib, sys

def report(name):
    import transformers.generation.utils
    pathlib.Path(sys.argv[-1], name).write_text(sys.modules["vlfix"].status()["rollout-checkpointing"].state)

if __name__ == "__main__":
    report(os.environ["RANK"])
    if os.environ["RANK"] == "1":
        child = multiprocessing.get_context("spawn").Process(target=report, args=["child"])
        child.start()
        child.join()
"""
LOCAL = ["--master_addr", "127.0.0.1"]
LAUNCHERS = {
    "torchrun": ["torch.distributed.run", "--nproc_per_node", 2, *LOCAL],
    "accelerate": ["accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, "--main_process_ip", "127.0.0.1"],
    "deepspeed": ["deepspeed.launcher.runner", "--num_accelerators", 2, "--hostfile", "none", *LOCAL],
}


def check_every_rank_and_child(python, launcher, folder):
    (folder / "worker.py").write_text(WORKER)
    (reports := folder / "reports").mkdir()
    done = python("-m", *LAUNCHERS[launcher], folder / "worker.py", reports, VLFIX="1", DS_ACCELERATOR="cpu")
    found = {path.name: path.read_text() for path in reports.iterdir()}
    assert found == dict.fromkeys(["0", "1", "child"], "applied"), done.stderr
