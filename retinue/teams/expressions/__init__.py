"""The expression language: Jinja's syntax, with Retinue's own evaluator.

Jinja only parses. Evaluating its tree here gives what a workflow needs and a template engine does
not: results that are JSON and the same in every process, no way to reach a Python object, an error
for every unknown name, and a count of the work done.
"""
