"""The Trainer of PaddleNLP, and of PaddleFormers, which succeeds it."""
