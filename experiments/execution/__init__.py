"""Plans jobs and runs them in worker processes."""
