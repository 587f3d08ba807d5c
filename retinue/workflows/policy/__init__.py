"""Rules that take values and return values, such as budgets, retries and the parsing of replies.

Nothing here calls Temporal, so it can be tested without a server.
"""
