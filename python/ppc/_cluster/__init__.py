"""The ranks of a job: their devices, their store, and their work together between steps."""
