"""The activities, which carry out a task's effects: model calls, tool calls, storage and delivery.

A model or tool activity makes one attempt and reports the outcome, and the workflow decides what follows.
Activities do decide what depends on a worker's own state or needs I/O: whether a breaker or a cap bars a
request, whether a cached result serves, and which teams a message is routed to.
"""
