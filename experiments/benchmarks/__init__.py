"""The benchmarks of `torchmdp bench`."""
