"""Looks inside a request: its attention, its likeliest ids, and the positions that its method gives."""
