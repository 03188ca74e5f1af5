"""Regret metrics, and the best fixed policy in hindsight."""
