"""What is measured: the operators, and how measurements are chosen and rounded."""
