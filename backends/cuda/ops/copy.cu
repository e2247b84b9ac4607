#include "copy.cuh"

#include "map.cuh"

moth_tensor tensor_over(void *data, moth_dtype dtype, int ndim, const int64_t *shape,
                        const int64_t *strides) {
    moth_tensor self = {data, nullptr, dtype, ndim, 1, true};
    for (int d = ndim - 1; d >= 0; self.numel *= shape[d--]) {
        self.shape[d] = shape[d];
        self.strides[d] = strides ? strides[d] : self.numel;
        self.contiguous &= shape[d] == 1 || self.strides[d] == self.numel;
    }
    return self;
}

namespace {

struct same {
    template <class T> __device__ T operator()(const T (&values)[1]) const {
        return values[0];
    }
};

enum { TILE = 32, TILE_ROWS = THREADS / TILE };

/* A stack of matrices whose rows are contiguous in the target, and whose columns are in the source. */
struct transposition {
    strided<2> stack;
    int64_t rows, columns, target_stride, source_stride;
    divisor tiles_across, tiles_down;
};

/* A tile passes through shared memory, so that a warp both reads and writes adjacent elements. */
template <class Bits>
__global__ void transpose(Bits *target, const Bits *source, IN_PLACE transposition work) {
    __shared__ Bits tile[TILE][TILE + 1];
    int x = (int)threadIdx.x % TILE, y = (int)threadIdx.x / TILE;
    for (int64_t i = blockIdx.x; i < work.stack.count * work.tiles_down.size * work.tiles_across.size;
         i += gridDim.x) {
        int64_t matrix = i, starts[2];
        int64_t column = work.tiles_across.split(matrix) * TILE, row = work.tiles_down.split(matrix) * TILE;
        work.stack.locate(matrix, starts);
        for (int k = 0; k < TILE; k += TILE_ROWS) {
            if (row + x < work.rows && column + y + k < work.columns)
                tile[y + k][x] = source[starts[1] + (column + y + k) * work.source_stride + row + x];
        }
        __syncthreads();
        for (int k = 0; k < TILE; k += TILE_ROWS) {
            if (row + y + k < work.rows && column + x < work.columns)
                target[starts[0] + (row + y + k) * work.target_stride + column + x] = tile[x][y + k];
        }
        __syncthreads();
    }
}

/* Gives false unless the copy is one of those, with sides that fill most of a tile. */
bool find_transposition(const strided<2> &layout, transposition *work) {
    int down = 1;
    while (down < layout.ndim && layout.strides[down][1] != 1)
        down++;
    if (down == layout.ndim || layout.strides[0][0] != 1 || layout.strides[0][1] <= 1)
        return false;
    int64_t rows = layout.sizes[down].size, columns = layout.sizes[0].size;
    *work = {{},
             rows,
             columns,
             layout.strides[down][0],
             layout.strides[0][1],
             divisor(divide_up(columns, TILE)),
             divisor(divide_up(rows, TILE))};
    for (int d = 1; d < layout.ndim; d++) {
        if (d != down)
            work->stack.add_outer(layout.sizes[d].size, layout.strides[d]);
    }
    return smaller(rows, columns) >= TILE / 2;
}

template <class Bits> __global__ void move_any(IN_PLACE mapping<Bits, 1> work) {
    FOR_EACH(i, work.layout.count) {
        int64_t offsets[2];
        work.layout.locate(i, offsets);
        const auto *source = (const Bits *)work.in[0].memory.data;
        ((Bits *)work.out.data)[offsets[0]] = source ? source[offsets[1]] : work.in[0].number;
    }
}

/* The source is a tensor of the target's dtype, or a number that becomes one. */
template <class Bits> moth_status move(const job &on, const moth_tensor *target, const moth_value &source) {
    auto work = mapping_of<Bits, 1>(on, target, &source);
    if (!work.in[0].memory.data) {
        with_dtype(target->dtype, [&](auto x) {
            x = host_number<decltype(x)>(source);
            memcpy(&work.in[0].number, &x, smaller(sizeof x, sizeof(Bits)));
        });
    }
    moth_status status;
    transposition tiled;
    if (try_packs<Bits, Bits>(on, work, same(), &status))
        return status;
    if (!find_transposition(work.layout, &tiled))
        return on.launch_over(target->numel, move_any<Bits>, work);
    int64_t tiles = tiled.stack.count * tiled.tiles_down.size * tiled.tiles_across.size;
    return on.launch(transpose<Bits>, on.blocks_for(tiles), THREADS, (Bits *)target->data,
                     (const Bits *)work.in[0].memory.data, tiled);
}

/* T holds every element of the source. */
template <class T> moth_status cast(const job &on, const moth_tensor *target, const moth_value &source) {
    auto work = mapping_of<T, 1>(on, target, &source);
    moth_status status;
    if constexpr (std::is_same_v<T, float>) {
        if (try_packs<float, float16>(on, work, same(), &status) ||
            try_packs<float16, float>(on, work, same(), &status) ||
            try_packs<float, bfloat16>(on, work, same(), &status) ||
            try_packs<bfloat16, float>(on, work, same(), &status))
            return status;
    }
    return launch_any(on, work, same());
}

} // namespace

moth_status assign(const job &on, const moth_tensor *target, const moth_value &source) {
    const moth_tensor *from = on.resident(source);
    if (target->numel == 0)
        return MOTH_OK;
    if (from && from->dtype != target->dtype)
        return with_computing(from->dtype, [&](auto x) { return cast<decltype(x)>(on, target, source); });
    return with_bits(target->dtype, [&](auto x) { return move<decltype(x)>(on, target, source); });
}

moth_status make_dense(const job &on, const moth_tensor *x, moth_dtype dtype, moth_tensor *dense) {
    if (!x || (x->contiguous && x->dtype == dtype)) {
        *dense = x ? view_of(x, x->ndim, x->shape) : moth_tensor{};
        return MOTH_OK;
    }
    moth_tensor source = *x; /* which may be `dense` itself */
    MOTH_TRY(on.scratch(dtype, source.ndim, source.shape, dense));
    return assign(on, dense, value_of(&source));
}
