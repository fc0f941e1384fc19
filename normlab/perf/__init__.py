"""What a run will cost and what it does cost: plan, bench and the checks of an install."""
