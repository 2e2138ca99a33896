/* The fixed matrix product by which GPUs are compared: C = A times B transposed, from bfloat16 into
 * float32. Both C and CUDA compile this. */
#pragma once

#include <stddef.h>

#define PRODUCT_KERNEL "product"

enum {
    PRODUCT_SIDE = 2048,
    PRODUCT_TILE = 16, /* the side of what the tensor cores take at once */
    PRODUCT_TILE_AREA = PRODUCT_TILE * PRODUCT_TILE,
    PRODUCT_TILES = PRODUCT_SIDE / PRODUCT_TILE,
    /* A warp makes 4 by 4 tiles of C, and a block has 2 by 2 warps. */
    PRODUCT_WARP_TILES = 4,
    PRODUCT_BLOCK_WARPS = 2,
    PRODUCT_GRID = PRODUCT_TILES / PRODUCT_WARP_TILES / PRODUCT_BLOCK_WARPS,
    PRODUCT_BLOCKS = PRODUCT_GRID * PRODUCT_GRID,
    PRODUCT_THREADS = 32 * PRODUCT_BLOCK_WARPS * PRODUCT_BLOCK_WARPS,
    /* The rows of A and of B repeat, so that a CPU can work out all of C in a moment. These are
     * primes, so a tile in the wrong place is still wrong. */
    PRODUCT_A_PERIOD = 61,
    PRODUCT_B_PERIOD = 67,
};

/* A matrix is stored tile by tile, in rows of tiles, and each tile row by row. */
static inline size_t product_index(size_t row, size_t column) {
    size_t tile = row / PRODUCT_TILE * PRODUCT_TILES + column / PRODUCT_TILE;
    return tile * PRODUCT_TILE_AREA + row % PRODUCT_TILE * PRODUCT_TILE + column % PRODUCT_TILE;
}
