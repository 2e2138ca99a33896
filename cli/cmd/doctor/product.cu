/* The kernel of product.h. It is for comparing one GPU with another, and does not reach their peak.
 * A tile is 512 adjacent bytes, so warps read straight from the caches and share nothing. */
#include <cuda_bf16.h>
#include <mma.h>

#include "cmd/doctor/product.h"

using namespace nvcuda::wmma;

constexpr int TILE = PRODUCT_TILE;
constexpr int SPAN = PRODUCT_WARP_TILES;

static __device__ int tile_at(int row, int column) {
    return (row * PRODUCT_TILES + column) * PRODUCT_TILE_AREA;
}

extern "C" __global__ void __launch_bounds__(PRODUCT_THREADS)
    product(const __nv_bfloat16 *a, const __nv_bfloat16 *b, float *c) {
    int block = static_cast<int>(blockIdx.x);
    int warp = static_cast<int>(threadIdx.x) / 32;
    int row = (block / PRODUCT_GRID * PRODUCT_BLOCK_WARPS + warp / PRODUCT_BLOCK_WARPS) * SPAN;
    int column = (block % PRODUCT_GRID * PRODUCT_BLOCK_WARPS + warp % PRODUCT_BLOCK_WARPS) * SPAN;
    fragment<matrix_a, TILE, TILE, TILE, __nv_bfloat16, row_major> left[SPAN];
    /* Reading B's rows as columns transposes it. */
    fragment<matrix_b, TILE, TILE, TILE, __nv_bfloat16, col_major> right[SPAN];
    fragment<accumulator, TILE, TILE, TILE, float> sums[SPAN * SPAN];
#pragma unroll
    for (int i = 0; i < SPAN * SPAN; i++)
        fill_fragment(sums[i], 0.0F);

    for (int k = 0; k < PRODUCT_TILES; k++) {
#pragma unroll
        for (int i = 0; i < SPAN; i++) {
            load_matrix_sync(left[i], a + tile_at(row + i, k), TILE);
            load_matrix_sync(right[i], b + tile_at(column + i, k), TILE);
        }
#pragma unroll
        for (int i = 0; i < SPAN * SPAN; i++)
            mma_sync(sums[i], left[i / SPAN], right[i % SPAN], sums[i]);
    }

#pragma unroll
    for (int i = 0; i < SPAN * SPAN; i++)
        store_matrix_sync(c + tile_at(row + i / SPAN, column + i % SPAN), sums[i], TILE,
                          mem_row_major);
}
