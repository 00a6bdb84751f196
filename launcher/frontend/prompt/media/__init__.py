"""Images in chat requests: from URLs to the tokens and pictures of a prompt."""
