"""Memory in ClickHouse: a log of versions, an index derived from it, and the cache of answers."""
