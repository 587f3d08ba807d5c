-- The text of answers while models write them. It is no part of the ledger, so it is neither synced nor kept.
CREATE TABLE IF NOT EXISTS retinue.stream_pieces
(
    stream String,
    asked_at UInt64,
    number UInt32,
    request_id String,
    text String,
    ending LowCardinality(String),
    at DateTime('UTC') DEFAULT now()
)
ENGINE = MergeTree
PARTITION BY toStartOfHour(at)
ORDER BY (stream, asked_at, number)
TTL at + INTERVAL 1 HOUR
SETTINGS ttl_only_drop_parts = 1, old_parts_lifetime = 5, merge_with_ttl_timeout = 600;
