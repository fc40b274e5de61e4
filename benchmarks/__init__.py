"""Speed and score tables. Their raw results are in results/."""
