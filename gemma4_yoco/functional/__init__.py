"""Generation as pure functions, with no scheduler and no host in the loop."""
