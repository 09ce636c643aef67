"""Turns a conversation into token streams: chat templates, tokenising and truncation."""
