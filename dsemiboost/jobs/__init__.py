"""Unattended work: a job's config, its run, publishing, and submission to a cluster."""
