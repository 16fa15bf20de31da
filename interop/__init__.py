"""Models out to, and in from, Hugging Face's format; and out to GGUF."""
