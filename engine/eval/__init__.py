"""The command line that joins a suite to an engine."""
