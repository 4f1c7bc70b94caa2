"""Turns a request into token ids: the chat template, the conversation and the escaping."""
