"""Another server as an engine, over its /v1/completions or its /v1/chat/completions.

engine                     what is known of the upstream
sending                    each job's request
discovery                  the questions that it is asked at start
connection, streaming      HTTP, and one streamed request
health                     whether it is up, and the end of waiting for one that isn't
sse, replies               reading a reply's events, for both routes
completions, chat_*        the two wire formats
llama, ollama              those servers' own routes
split_characters           the tokens that llama-server leaves out of its stream
servers                    how vLLM, SGLang, llama-server and Ollama differ
refusals, amendments       its errors as ours, and second tries after them
"""
