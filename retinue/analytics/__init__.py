"""The ledger in ClickHouse: its tables, the writer, and the queries that the commands run."""
