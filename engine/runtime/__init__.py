"""Runs requests on a decoder: the paged cache, the scheduler and the state of each step."""
