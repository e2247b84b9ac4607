/* Running a layer. A task has a block of windows, one group, and some of its panels. Each result is summed in
 * the same order whichever task has it, so the tasks may depend on the threads. */
#include "job.h"

#include <math.h>
#include <string.h>

/* Within these bounds, a block has as many windows as fit the second cache. A task that packs each
 * panel for itself takes more. */
enum { FEWEST_ROWS = 64, MOST_ROWS = 192, BLOCK_ELEMENTS = 1 << 16 };
enum { PACKING_ROWS = 256, PACKING_ELEMENTS = 1 << 20 };

/* A weight is packed whole for a single call only up to this size. */
enum { MOST_PACKED_BYTES = 8 << 20 };

typedef struct task {
    const layer_job *job;
    int64_t first, count, group; /* of its windows */
    int64_t row, plane;          /* the strides of `left`: from window to window, and from point to point */
    const float **taps;
    float *left, *points, *tile, *panel, *room;
} task;

/* An odd number of cache lines spreads rows over all sets of the cache. */
static int64_t spread(int64_t elements) {
    return (divide_up(elements, LANES) | 1) * LANES;
}

static int64_t tap_count(const layer_job *job) {
    return job->down.kernel * job->across.kernel;
}

/* Lays out a task's memory from `scratch`, unless that is NULL. Gives its elements. */
static int64_t lay_out(task *self, float *scratch) {
    const layer_job *job = self->job;
    bool is_winograd = job->method == METHOD_WINOGRAD;
    int64_t tile = job->block * MOST_COLUMNS, room = pack_room(job), total = 0;
    self->row = spread(is_winograd ? job->shape.inputs : job->depth);
    self->plane = job->method == METHOD_PLANES ? (int64_t)job->planes.bytes / (int64_t)sizeof(float)
                                               : spread(job->block * self->row);
    float **parts[] = {&self->tile, &self->points, &self->left, &self->panel, &self->room};
    const int64_t sizes[] = {
        is_winograd ? 4 * tile : tile, is_winograd ? WINOGRAD_POINTS * spread(tile) : 0,
        self->plane *
            (is_winograd ? WINOGRAD_POINTS : job->method == METHOD_UNFOLDED || job->method == METHOD_PLANES),
        job->packed ? 0 : panel_size(job), room > STEP_ROOM ? room : STEP_ROOM};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; total += spread(sizes[i++]))
        *parts[i] = scratch ? scratch + total : NULL;
    self->taps = scratch ? (const float **)(scratch + total) : NULL;
    return total + job->block * tap_count(job) * (int64_t)sizeof(float *) / (int64_t)sizeof(float);
}

/* ---- Reading windows ---- */

static void find_taps(const task *self) {
    const layer_job *job = self->job;
    const window_axis down = job->down, across = job->across;
    const int64_t taps = tap_count(job), channels = job->channels;
    const float *padding = job->padding, *first = job->x.data + self->group * job->shape.inputs;
    for (int64_t done = 0, count; done < self->count; done += count) {
        int64_t line = (self->first + done) / across.count, column = (self->first + done) % across.count;
        const float *image = first + line / down.count * job->x.image, **tap = self->taps + done * taps;
        count = smaller(self->count - done, across.count - column);
        for (int64_t i = 0; i < down.kernel; i++) {
            int64_t y = window_position(down, line % down.count, i);
            uint64_t width = (uint64_t)y < (uint64_t)down.size ? (uint64_t)across.size : 0;
            for (int64_t j = 0; j < across.kernel; j++, tap++) {
                int64_t x = window_position(across, column, j), at = (y * across.size + x) * channels;
                for (int64_t n = 0; n < count; n++, x += across.stride, at += across.stride * channels)
                    tap[n * taps] = (uint64_t)x < width ? image + at : padding;
            }
        }
    }
}

/* Where the pixels of each row of a window lie side by side, one copy takes them all. */
static void unfold_windows(const task *self) {
    const layer_job *job = self->job;
    const int64_t inputs = job->shape.inputs, taps = job->taps, wide = job->across.kernel;
    for (int64_t n = 0; n < self->count; n++) {
        const float **tap = self->taps + n * taps;
        float *row = self->left + n * self->row;
        if (job->across.dilation == 1 && job->shape.groups == 1 && tap[0] != job->padding &&
            tap[taps - 1] != job->padding) {
            job->loops->copy(row, wide * inputs, tap[0], job->down.dilation * job->across.size * inputs,
                             job->down.kernel, wide * inputs);
            continue;
        }
        for (int64_t i = 0; i < taps; i++)
            job->loops->copy(row + i * inputs, 0, tap[i], 0, 1, inputs);
    }
}

/* ---- Panels ---- */

static void finish_rows(const task *self, patch where) {
    int64_t pixels = self->job->down.count * self->job->across.count;
    for (int64_t done = 0; done < self->count; done += where.pixels) {
        where.image = (self->first + done) / pixels;
        where.pixel = (self->first + done) % pixels;
        where.pixels = smaller(self->count - done, pixels - where.pixel);
        steps_finish(self->job, self->tile + done * where.width, where, self->room);
    }
}

/* The windows of one line give two lines of pixels. The last line or column may be one too many. */
static void finish_winograd(const task *self, patch where, int64_t stride) {
    const layer_job *job = self->job;
    const int64_t height = job->shape.down.count, width = job->shape.across.count;
    for (int64_t done = 0, count; done < self->count; done += count) {
        int64_t line = (self->first + done) / job->across.count, x = (self->first + done) % job->across.count;
        count = smaller(self->count - done, job->across.count - x);
        if (!BEST_LEVEL(window_loops)
                 ->winograd_results(self->tile, self->points + done * where.width, stride, count, where.width,
                                    job->bias + where.channel))
            *job->has_overflowed = true;
        where.image = line / job->down.count;
        where.pixels = smaller(2 * count, width - 2 * x);
        for (int64_t i = 0, y = 2 * (line % job->down.count); i < 2 && y < height; i++, y++) {
            where.pixel = y * width + 2 * x;
            steps_finish(job, self->tile + 2 * i * count * where.width, where, self->room);
        }
    }
}

/* `product` has the panel, and what is to be fetched meanwhile. */
static void run_panel(const task *self, panel_product product, patch where) {
    const layer_job *job = self->job;
    if (HAS_WINDOWS && job->method == METHOD_WINOGRAD) {
        int64_t stride = spread(job->block * where.width);
        product.k = job->shape.inputs;
        product.depth = unfolding_depth(product.k, 1);
        product.ahead_bytes /= WINOGRAD_POINTS;
        for (int64_t point = 0; point < WINOGRAD_POINTS; point++) {
            product.c = self->points + point * stride;
            job->loops->multiply(&product);
            product.a += self->plane;
            product.b += product.k * job->loops->columns;
            product.ahead += product.ahead_bytes;
        }
        finish_winograd(self, where, stride);
        return;
    }
    bool is_direct = job->step_count == 0 && job->out.channel == 1 && where.channels == where.width &&
                     (!product.terms || self->count % job->loops->rows == 0);
    if (is_direct) {
        product.c_stride = job->shape.groups * job->shape.outputs;
        product.c = job->out.data + self->first * product.c_stride + where.channel;
    }
    product.start = job->bias + where.channel;
    product.bounds = job->bounds;
    window_tile tile = {product.c,     self->taps,     self->count,      job->taps,
                        where.channel, where.channels, product.c_stride, job->bounds};
    if (HAS_WINDOWS && job->method == METHOD_MAXIMUM)
        BEST_LEVEL(window_loops)->maximum(&tile);
    else if (HAS_WINDOWS && job->method == METHOD_DEPTHWISE)
        BEST_LEVEL(window_loops)->depthwise(&tile, product.b, product.start);
    else
        job->loops->multiply(&product);
    if (!is_direct)
        finish_rows(self, where);
}

/* Gives the product by a panel, which it packs if that has not been done. The weights that come next are to
 * be fetched meanwhile, if they are contiguous. */
static void take_panel(const task *self, int64_t index, panel_product *product) {
    const layer_job *job = self->job;
    int64_t size = panel_size(job), columns = job->loops->columns;
    product->b = job->packed ? job->packed + index * size : self->panel;
    if (job->packed) {
        product->ahead = (const char *)(product->b + (job->method == METHOD_WINOGRAD ? size / 8 : size));
        product->ahead_bytes = size * (int64_t)sizeof(float);
        return;
    }
    pack_panel(job, index, self->panel, self->room);
    size = job->weight.row_stride * (int64_t)sizeof(float);
    product->ahead =
        job->weight.data + (self->group * job->shape.outputs + (index % job->panels + 1) * columns) * size;
    product->ahead_bytes = job->weight.row_stride == job->shape.inputs * job->taps ? columns * size : 0;
}

static void run_panels(const task *self, panel_product product, int64_t part) {
    const layer_job *job = self->job;
    const int64_t columns = job->loops->columns, outputs = job->shape.outputs;
    product.c = self->tile;
    product.m = self->count;
    product.k = job->depth;
    product.depth = job->method == METHOD_PLANES ? job->depth : unfolding_depth(job->depth, 1);
    for (int64_t i = part * job->panels / job->parts; i < (part + 1) * job->panels / job->parts; i++) {
        patch where = {.channel = self->group * outputs + i * columns,
                       .channels = smaller(columns, outputs - i * columns)};
        product.width = product.c_stride = where.width =
            where.channels > columns / 2 || product.terms ? columns : columns / 2;
        if (job->method != METHOD_MAXIMUM)
            take_panel(self, self->group * job->panels + i, &product);
        run_panel(self, product, where);
    }
}

static void run_block(const void *data, int64_t index, void *scratch) {
    const layer_job *job = data;
    task self = {job, index / job->parts / job->shape.groups * job->block,
                 .group = index / job->parts % job->shape.groups};
    self.count = smaller(job->block, job->windows - self.first);
    lay_out(&self, scratch);
    panel_product product = {.a = self.left, .a_stride = self.row};
    if (job->method == METHOD_ROWS) {
        product.a = job->x.data + self.first * job->x.pixel + self.group * job->shape.inputs;
        product.a_stride = job->x.pixel;
    } else if (HAS_WINDOWS) {
        find_taps(&self);
        if (job->method == METHOD_UNFOLDED)
            unfold_windows(&self);
        for (int64_t n = 0; job->method == METHOD_WINOGRAD && n < self.count; n++)
            BEST_LEVEL(window_loops)
                ->winograd_window(self.left + n * self.row, self.plane, self.taps + n * WINOGRAD_POINTS,
                                  job->shape.inputs);
    }
    run_panels(&self, product, index % job->parts);
}

/* A task of METHOD_PLANES has a band of one image, which it takes block by block. */
static void run_band(const void *data, int64_t index, void *scratch) {
    const layer_job *job = data;
    int64_t image = index / job->planes.bands;
    band where = unfolding_band(&job->planes, index % job->planes.bands);
    task self = {job};
    lay_out(&self, scratch);
    unfolded left = unfold(&job->planes, where, job->x.data + image * job->x.image, job->channels, self.left);
    for (int64_t done = 0; done < where.count; done += job->block) {
        self.first = image * job->down.count * job->across.count + where.first + done;
        self.count = smaller(job->block, where.count - done);
        run_panels(&self, (panel_product){.a = (const float *)left.data + done, .terms = left.rows}, 0);
    }
}

/* ---- Cutting the work ---- */

/* Winograd's windows are 4x4, and two pixels apart. */
static window_axis windows_of(const layer_job *job, window_axis axis) {
    return job->method == METHOD_WINOGRAD
               ? (window_axis){axis.size, divide_up(axis.count, 2), 4, 2, axis.padding, 1}
               : axis;
}

/* Where there are few blocks, the threads share the panels of each. Gives the number of tasks. */
static int64_t cut(layer_job *job, int threads) {
    if (HAS_WINDOWS && job->method == METHOD_PLANES) {
        job->planes = unfolding_plan(job->shape, MOTH_FLOAT32);
        job->block = MOST_ROWS;
        job->parts = 1;
        return job->shape.batch * job->planes.bands;
    }
    int64_t most = job->packed ? smaller(MOST_ROWS, BLOCK_ELEMENTS / job->depth)
                               : smaller(PACKING_ROWS, PACKING_ELEMENTS / job->depth);
    int64_t rows = job->loops->rows,
            blocks = divide_up(job->windows, most > FEWEST_ROWS ? most : FEWEST_ROWS);
    if (job->panels * job->shape.groups < threads * 2L && job->windows >= rows * threads)
        blocks = divide_up(blocks, threads) * threads;
    job->block = divide_up(divide_up(job->windows, blocks), rows) * rows;
    blocks = divide_up(job->windows, job->block) * job->shape.groups;
    job->parts = blocks % threads && blocks < 8L * threads ? smaller(threads, job->panels) : 1;
    return blocks * job->parts;
}

moth_status tasks_run(moth_call *call, layer_job *job, bool *is_done) {
    job->down = windows_of(job, job->shape.down);
    job->across = windows_of(job, job->shape.across);
    job->windows = job->shape.batch * job->down.count * job->across.count;
    int64_t size = job->shape.groups * job->panels * panel_size(job);
    if (!job->packed && job->method != METHOD_MAXIMUM && job->windows > PACKING_ROWS &&
        size <= MOST_PACKED_BYTES / (int64_t)sizeof(float)) {
        void *packed;
        MOTH_TRY(moth_call_scratch(call, size, sizeof(float), &packed));
        MOTH_TRY(pack_all(call, job, packed));
        job->packed = packed;
    }
    float *padding = NULL;
    if (job->method != METHOD_ROWS)
        MOTH_TRY(read_channels(call, &(moth_value){0}, job->channels, &padding));
    for (int64_t i = 0; job->method == METHOD_MAXIMUM && i < job->channels; i++)
        padding[i] = -INFINITY;
    job->padding = padding;
    _Atomic bool has_overflowed = false;
    job->has_overflowed = &has_overflowed;
    int threads = threads_for(call, (double)job->windows * (double)size);
    int64_t tasks = cut(job, threads);
    MOTH_TRY(
        cpu_for_uncleared_tasks(call, tasks, threads, (double)lay_out(&(task){job}, NULL) * sizeof(float),
                                HAS_WINDOWS && job->method == METHOD_PLANES ? run_band : run_block, job));
    job->has_overflowed = NULL;
    *is_done = !has_overflowed;
    return MOTH_OK;
}
