"""The sections of the benchmark. Each returns a Markdown table."""
