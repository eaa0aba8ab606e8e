"""What the model wrote: how its answers changed, and which prompts teach it nothing."""
