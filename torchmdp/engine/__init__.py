"""The engine: runs a chunk of episodes for a batch of seeds in one call, eagerly or compiled."""
