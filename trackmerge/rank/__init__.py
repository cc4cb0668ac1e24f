"""The buffer, timers, sampler and sender of one rank."""
