"""Adapters for Lightning, Transformers and Accelerate. Each is imported only when it is used."""
