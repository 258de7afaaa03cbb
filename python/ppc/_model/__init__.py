"""A captured model, its settings, and the plan that is proved for it."""
