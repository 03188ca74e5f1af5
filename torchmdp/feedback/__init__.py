"""Feedback models: delayed feedback, and aggregate feedback."""
