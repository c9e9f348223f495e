"""What Python looked at in a call, and the guard that checks it in later ones. See tracker."""
