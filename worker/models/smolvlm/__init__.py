"""SmolVLM, whose architecture is Idefics3: a Llama decoder that sees an image as square tiles and an overview."""
