"""Identifying networks and defenses for the cache key: by weights, by code, and by behavior."""
