"""Batch jobs: a file of rows in, a file of answers out, however often the job is killed."""
