"""Offline jobs in OpenAI's batch format. docs/batch.md is their manual."""
