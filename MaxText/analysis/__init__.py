"""What a run will cost, what the compiler made of it, and what to change. Training never imports this."""
