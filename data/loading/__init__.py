"""Shards to training rows."""
