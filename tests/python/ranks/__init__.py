"""Checks that every rank of a job runs. `test_groups.py` starts the jobs, and reports on them."""
