"""Keeps stored responses, in this process and in the store that replicas share."""
