"""PaddleOCR-VL: an ERNIE decoder that sees an image whole, at close to its own size, on a grid of positions."""
