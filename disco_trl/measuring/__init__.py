"""Evaluation, audits and verdicts."""
