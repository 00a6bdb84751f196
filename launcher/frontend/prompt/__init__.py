"""From a conversation to a prompt: templates, images and grammars."""
