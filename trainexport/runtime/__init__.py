"""Running an artifact: loading it, the Trainer and the Stage, their input checks, and data parallelism."""
