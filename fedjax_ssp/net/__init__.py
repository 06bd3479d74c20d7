"""How bytes reach real devices and come back."""
