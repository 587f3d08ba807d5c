"""The workflow's side of a code step: it carries out the calls of a function that runs on a worker."""
