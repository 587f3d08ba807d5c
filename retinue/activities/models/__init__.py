"""Makes one request to one model, through `pydantic_ai.direct`, with the SDKs' own retries off."""
