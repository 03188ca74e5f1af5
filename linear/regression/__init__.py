"""Least-squares regression on the features of a policy set or of an MDP. `torchmdp.linear` defines the axes."""
