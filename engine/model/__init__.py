"""From the files of a checkpoint to one configurable decoder."""
