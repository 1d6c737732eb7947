"""Hand rows to a training loop: batch options, padding and output formats."""
