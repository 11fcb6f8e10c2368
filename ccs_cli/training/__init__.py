"""Training: data, objectives, optimiser and the loop."""
