"""The records that Retinue reads, stores and sends: team files, definitions, payloads, envelopes and events."""
