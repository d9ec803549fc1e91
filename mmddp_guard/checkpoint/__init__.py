"""What is saved after a fault: the emergency checkpoint, and captures for a replay."""
