"""What `ppc dry-run` loads into a job. docs/architecture.md describes the parts."""
