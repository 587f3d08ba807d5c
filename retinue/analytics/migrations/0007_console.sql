-- A token is revoked by a second row with its hash.
CREATE TABLE IF NOT EXISTS retinue.access_tokens
(
    hash String,
    name String,
    role LowCardinality(String),
    tenants Array(String),
    revoked Bool,
    created_at DateTime('UTC')
)
ENGINE = ReplacingMergeTree(revoked)
ORDER BY hash
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;
