"""What Paddock's processes share: messages, channels and memory."""
