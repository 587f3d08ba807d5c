"""What a model is shown: an agent's instructions and transcript, fitted to the model's context window."""
