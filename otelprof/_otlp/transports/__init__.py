"""One module for each way a request can leave. Each makes one attempt and says how it went."""
