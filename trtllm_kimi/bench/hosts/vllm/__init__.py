"""`bench vllm`: whole steps of the real vLLM, with the plugin off and on."""
