"""The protocol adapters and the route table: wire requests become GenerationParams, and events become bytes."""
