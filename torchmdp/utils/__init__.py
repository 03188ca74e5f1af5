"""Input validation, random numbers, memory limits and other helpers that depend on no MDP."""
