"""Newton solvers for optimisation over occupancy measures."""
