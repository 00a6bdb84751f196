"""Where each job runs, and how it goes on when its replica does not."""
