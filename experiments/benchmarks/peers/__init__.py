"""Standalone scripts that run the benchmark workloads with other libraries. They do not import torchmdp."""
