"""Confidence sets for the transitions, loss estimators and bonuses."""
