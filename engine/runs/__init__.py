"""The commands on a run folder that need the engine: show, rerun, remove and export --with-prompts."""
