"""Whole training runs, drawn from the settings that people combine, and judged by the weights that they end with."""
