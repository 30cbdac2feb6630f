"""Looking inside an update, for any model: gradients, memory and pictures."""
