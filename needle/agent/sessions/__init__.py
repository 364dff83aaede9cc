"""Conversations that last: their handle, who may run them, and their stored form."""
