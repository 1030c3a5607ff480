"""Faults of SFT, DPO and KTO, which train on answers that the dataset holds."""
