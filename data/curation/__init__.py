"""Filters that drop documents, and PII redaction."""
