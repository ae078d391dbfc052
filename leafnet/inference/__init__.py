"""From a trained model to answers, without Lightning."""
