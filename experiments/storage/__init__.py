"""The manifest and the checkpoints of an output directory."""
