"""The controller: it decides which processes run, and where each request goes."""
