"""What operators see. Every view reads one snapshot."""
