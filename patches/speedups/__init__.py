"""Work that a group of completions repeats. These are off unless asked for, since sums change their order."""
