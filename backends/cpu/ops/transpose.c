/* Copies whose source lies densest along another dimension than the last. They go by tiles. */
#include "cpu/convert.h"
#include "cpu/strided.h"

/* A stack of matrices to transpose. */
typedef struct transposition {
    strided target, source; /* with the same shape, in which that dimension is last but one */
    int64_t down, across;   /* tiles in each matrix */
} transposition;

enum { TILE = 64, BAND = 4 };

/* A tile is on the stack, so one of wide elements has half as many rows. */
static int64_t tile_rows(moth_dtype dtype) {
    return moth_dtype_size(dtype) > 4 ? TILE / 2 : TILE;
}

/* Converts a band of rows at a time, and fetches the next band of `far`, which is the target or the source:
 * its rows are too short for the processor to do that by itself. */
static void move_rows(plane target, plane source, plane far, int64_t rows, int64_t columns) {
    converter convert = converter_for(source.dtype, target.dtype);
    int64_t bytes = far.step < CACHE_LINE ? columns * far.step : 0;
    for (int64_t row = 0, fetched = 0; row < rows; row += BAND) {
        for (; fetched < smaller(row + BAND + BAND, rows); fetched++) {
            for (int64_t offset = 0; offset < bytes; offset += CACHE_LINE)
                __builtin_prefetch(far.data + fetched * far.row_step + offset);
        }
        plane to = {target.data + row * target.row_step, target.dtype, target.row_step, target.step};
        plane from = {source.data + row * source.row_step, source.dtype, source.row_step, source.step};
        convert(&to, &from, smaller(BAND, rows - row), columns);
    }
}

/* A tile passes through a buffer, so that both sides are touched in whole rows. Read where they lie, lines
 * that are a power of two apart would drive each other out of the cache. */
static void transpose_tiles(const void *data, int64_t start, int64_t end) {
    const transposition *job = data;
    const strided *target = &job->target, *source = &job->source;
    int column = source->ndim - 1, row = column - 1, size = moth_dtype_size(target->dtype);
    _Alignas(CACHE_LINE) char buffer[TILE * (TILE * sizeof(float) + CACHE_LINE)];
    int64_t height = tile_rows(target->dtype), pitch = height * size + CACHE_LINE, index[MOTH_MAX_DIMS];
    for (int64_t tile = start; tile < end; tile++) {
        int64_t top = tile / job->across % job->down * height, left = tile % job->across * TILE;
        int64_t first =
            (tile / job->across / job->down * source->shape[row] + top) * source->shape[column] + left;
        int64_t rows = smaller(height, source->shape[row] - top),
                columns = smaller(TILE, source->shape[column] - left);
        plane from = {strided_locate(source, first, index), source->dtype, source->steps[column],
                      source->steps[row]};
        plane to = {strided_locate(target, first, index), target->dtype, target->steps[row],
                    target->steps[column]};
        move_rows((plane){buffer, target->dtype, pitch, size}, from, from, columns, rows);
        move_rows(to, (plane){buffer, target->dtype, size, pitch}, to, rows, columns);
    }
}

static void swap_dims(strided *self, int a, int b) {
    int64_t size = self->shape[a], step = self->steps[a];
    self->shape[a] = self->shape[b];
    self->steps[a] = self->steps[b];
    self->shape[b] = size;
    self->steps[b] = step;
}

/* Gives `self` the shape of `model`, if that only splits its dimensions. */
static bool split_like(strided *self, const strided *model) {
    strided whole = *self;
    int own = whole.ndim - 1;
    self->ndim = model->ndim;
    for (int64_t d = model->ndim - 1, inner = 1; d >= 0; inner *= model->shape[d--]) {
        if (inner == whole.shape[own]) {
            own--;
            inner = 1;
        }
        if (whole.shape[own] % (inner * model->shape[d]) != 0)
            return false;
        self->shape[d] = model->shape[d];
        self->steps[d] = whole.steps[own] * inner;
    }
    return true;
}

bool strided_transpose(const moth_call *call, const strided *target, const strided *source, int64_t count) {
    if (count <= BLOCK)
        return false;
    int last = source->ndim - 1, near = last;
    for (int d = 0; d < last; d++)
        near = source->steps[d] > 0 && source->steps[d] < source->steps[near] ? d : near;
    if (near == last || source->steps[last] < CACHE_LINE || source->shape[last] < TILE / 4)
        return false;
    transposition job = {*target, *source};
    if (!split_like(&job.target, source))
        return false;
    swap_dims(&job.target, near, last - 1);
    swap_dims(&job.source, near, last - 1);
    job.down = divide_up(source->shape[near], tile_rows(target->dtype));
    job.across = divide_up(source->shape[last], TILE);
    int64_t tiles = count / (source->shape[near] * source->shape[last]) * job.down * job.across;
    cpu_for_ranges(call, tiles, divide_up(GRAIN, divide_up(count, tiles)), transpose_tiles, &job);
    return true;
}
