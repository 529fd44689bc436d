"""Runs vLLM's Python sources without its build, for the plugin's tests and for vLLM's own."""
