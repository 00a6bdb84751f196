"""The op sets that a model runs on. `interface.py` says what each provides."""
