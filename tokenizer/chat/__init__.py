"""Conversations to ids, through a chat template."""
