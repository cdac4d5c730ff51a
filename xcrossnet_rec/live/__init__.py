"""Live state: posted events and items, their durable store, and the model that follows it."""
