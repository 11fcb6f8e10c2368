"""For each network: the sensing that training simulates, its loss, and its recipe."""
