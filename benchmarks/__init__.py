"""Benchmarks of torch_ltmatmul beside stock PyTorch. Run `python -m benchmarks --help`."""
