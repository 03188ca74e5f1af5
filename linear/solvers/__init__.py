"""The G-optimal design, the allocation problem OP, and Catoni's estimator."""
