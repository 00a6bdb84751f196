"""Images on their way to a worker. A picture is one input of a vision encoder: a whole image, or one tile of it.

The front end keeps the pixels. A worker asks for those that it is about to encode, so its budget bounds what it holds,
and a picture that the cache covers never travels.
"""

from ipc.codec import message


@message
class Picture:
    digest: bytes  # over the image's file and the preprocessing settings
    start: int  # Its embeddings take the place of prompt tokens [start, end).
    end: int
    height: int  # in pixels
    width: int
    grid_width: int  # Its tokens have rotary positions on a grid this wide. With 0, they count on as text does.


@message
class WantPixels:
    """Rank 0 to controller."""

    lease: int
    picture: int  # an index into `Place.pictures`


@message
class Pixels:
    """Controller to rank 0, in answer, unless the lease has been withdrawn."""

    lease: int
    picture: int
    data: bytes  # [height, width, RGB]
