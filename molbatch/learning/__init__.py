"""Active learning: a model explores, a teacher labels what it is unsure of, and it trains on."""
