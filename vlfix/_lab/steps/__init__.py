"""One step of a stock online trainer on a tiny model of any architecture, judged against one sample at a time."""
