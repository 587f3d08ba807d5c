"""A task's serialisable state, and the `Scope` through which a step reads and changes it."""
