"""Settings to a corpus, a tokenizer and shards."""
