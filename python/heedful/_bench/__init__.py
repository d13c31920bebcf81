"""`heedful bench`, and the workloads that `heedful warmup` shares with it."""
