"""How flat a solution is, and what that says about its generalization."""
