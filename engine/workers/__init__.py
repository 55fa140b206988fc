"""Divides the samples among whole engines: the jobs of an array, or Ray's actors."""
