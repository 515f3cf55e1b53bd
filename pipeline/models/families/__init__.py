"""One module a family, named after its `model_type`. `models/family.py` finds them."""
