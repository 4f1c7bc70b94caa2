"""A transformers model, run in this process. `engine` schedules the jobs, and `decoding` computes them."""
