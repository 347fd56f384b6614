"""What other libraries call: transformers, diffusers and vLLM; and the server."""
