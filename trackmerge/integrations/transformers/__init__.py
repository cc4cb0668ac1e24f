"""The Transformers Trainer. Its own reporting stays as it is, and trackmerge writes beside it."""
