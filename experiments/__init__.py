"""Experiment configuration, execution, storage and reporting, and the command-line interface."""
