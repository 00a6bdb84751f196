"""`--autoscale`: how much work each role has, and when devices change their role for it."""
