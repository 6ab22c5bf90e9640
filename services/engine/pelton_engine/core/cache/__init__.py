"""The KV cache as the scheduler sees it: the pool, the prefix cache and the cache groups."""
