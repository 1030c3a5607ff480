"""What only a GPU has, played on a CPU with the same rules. Probes and tests use these, and no fix does."""
