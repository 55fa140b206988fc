"""BABILong (Kuratov et al., 2024): questions about a few facts that are hidden in the text of books."""
