"""`make test-gpu` and the GPU bundle: whole runs and the probes, in the environment that is already there."""
