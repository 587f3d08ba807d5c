"""A task's use of memory: access to shelves, anchors, and the cache of answers."""
