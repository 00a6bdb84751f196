"""What the launchers, the controller and the front ends say to each other."""
