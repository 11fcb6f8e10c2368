"""Training: data, recipes, the optimiser and the loop."""
