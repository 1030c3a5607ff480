"""`make test-gpu`: whole runs and the probes, in the environment that is already there."""
