"""Parses and validates experiment files, and builds their components."""
