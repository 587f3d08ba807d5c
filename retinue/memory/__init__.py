"""Memory in ClickHouse: a log of versions, an index that is made from it, and the cache of answers."""
