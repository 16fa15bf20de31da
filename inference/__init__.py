"""Text in, text out: completion, chat, scores, and a look inside the model."""
