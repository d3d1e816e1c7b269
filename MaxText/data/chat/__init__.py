"""From conversations to token ids, with a loss on what the assistant writes."""
