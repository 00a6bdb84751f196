"""The shape of KV memory, on which a runner and its cache manager agree."""

from ipc.codec import message

SCRATCH_BLOCK = 0  # Never leased: warm-up and padding may write here.


@message
class KVShape:
    """What one rank keeps for each token.

    Its pool is an array of bytes, `[layers, 2, blocks, heads, tile_bytes]`, with K before V. A tile is one head's
    K or V for one block's tokens. The cache manager moves whole tiles and never looks inside one.
    """

    layers: int
    total_heads: int  # KV heads of the whole model
    first_head: int  # This rank holds heads [first_head, first_head + heads). Ranks may overlap.
    heads: int
    head_bytes: int  # of one head's K, or V, for one token
    layout: str  # Names the dtype and the order within a tile. Blocks of different layouts never mix.

    def pool_shape(self, blocks: int, block_size: int) -> tuple[int, ...]:
        return (self.layers, 2, blocks, self.heads, block_size * self.head_bytes)

    def block_bytes(self, block_size: int) -> int:
        return self.layers * 2 * self.heads * block_size * self.head_bytes

    def whole(self) -> "KVShape":
        """The shape outside a device, where a block holds every head."""
        return KVShape(self.layers, self.total_heads, 0, self.total_heads, self.head_bytes, self.layout)
