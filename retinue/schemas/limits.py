"""The limits and defaults that several modules share. docs/team-file.md lists those that users can meet."""

from datetime import timedelta

KIB = 1024
MIB = 1024 * KIB

TEAM_FILE_BYTES = 256 * KIB
NESTING_LEVELS = 32
# Temporal's PostgreSQL and MySQL schemas allow no longer id. A task's id is shorter, to leave room for its
# children's suffixes.
WORKFLOW_ID_BYTES = 255
TASK_ID_BYTES = 200

TASK_INPUT_BYTES = 512 * KIB
TOOL_RESULT_BYTES = 16 * MIB
MODEL_REPLY_BYTES = 256 * KIB
FOR_EACH_ITEMS = 10_000
PRIVATE_BYTES = 16 * KIB

DEFAULT_TASK_TOKENS = 1_000_000
DEFAULT_ROUND_TOKENS = 5_000_000  # Each call of a round counts the whole conversation again.
DEFAULT_MAX_TURNS = 50
# Where the team sets no cap on a reply, the default is between these two.
SHORT_REPLY_TOKENS = 2048
LONG_REPLY_TOKENS = 8192
LOCAL_CONTEXT_TOKENS = 8192
UNKNOWN_CONTEXT_TOKENS = 1_000_000
BRANCHES_AT_ONCE = 128
CODE_CALLS_AT_ONCE = 64
READS_AT_ONCE = 8
SUMMARY_BYTES = 5 * KIB
TEAM_LEVELS = 8
HOPS = 10
LONG_PROMPT_BYTES = 4 * KIB
IMAGES_PER_REQUEST = 16
IMAGE_BYTES = 11 * MIB  # as base64, an image has to fit in a tool's result
DOCUMENT_BYTES = 10 * MIB  # the same, with room for its text
ENTRY_BYTES = MIB
DATA_FILE_BYTES = 256 * MIB
TOOL_CACHE_SECONDS = 3600

# A definition travels in one payload, with its tools' schemas and its sub-teams.
DEFINITION_BYTES = 768 * KIB

# Steps wrap and join one another's results, so a value may grow past what came in.
VALUE_BYTES = 64 * MIB
VALUE_LEVELS = 100

# A larger value is stored in ClickHouse and travels by reference.
INLINE_BYTES = 64 * KIB

# The start of a stored tool result, which travels beside its reference.
EXCERPT_BYTES = 32 * KIB

# Temporal refuses a payload over 2 MiB. This leaves room for the events that are attached to a request.
PAYLOAD_BYTES = 1536 * KIB

HEARTBEAT_TIMEOUT = timedelta(seconds=12)
"""How long a worker may be silent before its calls count as lost."""


def in_units(size_bytes: int) -> str:
    """Write a size as people read it: `512 KiB`, `1.5 MiB`."""
    if size_bytes >= MIB:
        return f"{round(size_bytes / MIB, 1):g} MiB"
    return f"{round(size_bytes / KIB, 1):g} KiB" if size_bytes >= KIB else f"{size_bytes} bytes"
