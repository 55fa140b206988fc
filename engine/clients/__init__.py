"""Models that a server runs, behind the chat API that OpenAI defined."""
