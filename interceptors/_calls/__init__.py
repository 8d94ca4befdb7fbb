"""What one client call and one server call go through, whichever adapter drives it."""
