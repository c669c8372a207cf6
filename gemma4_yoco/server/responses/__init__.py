"""`/v1/responses`: OpenAI's Responses API, without state, as a translation onto chat."""
