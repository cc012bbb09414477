"""From a trained model to a binary."""
