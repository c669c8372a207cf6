"""OpenAI's and Anthropic's APIs. Nothing else imports FastAPI, uvicorn or llguidance.

body → protocol → completions or chat → `Job` → dispatch → the engine → choice → exchange → reply
"""
