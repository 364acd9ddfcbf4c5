"""From a checked config to a running job. Whatever can be refused is refused before a step."""
