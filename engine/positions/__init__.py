"""Positional methods, as pure functions from plan to plan. Importing them does not import torch."""
