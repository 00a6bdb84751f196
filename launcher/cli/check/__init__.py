"""`paddock check`: tests of this machine, in a table fit for a bug report."""
