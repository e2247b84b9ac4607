/* What the files of layers share. Images lie with their channels last while they are read, so each pixel is a
 * row of a matrix product, as is each row of `linear`. A task takes a block of windows, and makes their
 * results a panel of channels at a time, in a tile that stays in the first cache until all steps have been
 * applied. */
#ifndef MOTH_LAYER_JOB_H
#define MOTH_LAYER_JOB_H

#include "common/window.h"
#include "cpu/ops/unfold.h"
#include "cpu/simd/packed_loops.h"
#include "cpu/simd/window_loops.h"
#include "layer.h"

typedef enum layer_method {
    METHOD_ROWS,     /* the input is the left side as it lies: a product, or a 1x1 convolution */
    METHOD_PLANES,   /* for few channels, which stay first: the left side is that of ops/unfold.h, turned */
    METHOD_UNFOLDED, /* each window is copied into a row */
    METHOD_WINOGRAD,
    METHOD_DEPTHWISE,
    METHOD_MAXIMUM
} layer_method;

/* A build without convolution has only METHOD_ROWS. */
#define HAS_WINDOWS KEEPS_OP("conv2d")

/* Elements by their strides. That of the pixels or that of the channels is 0 or 1. */
typedef struct images {
    float *data;
    int64_t image, pixel, channel;
} images;

typedef struct layer_step {
    pointwise_loop loop; /* NULL for batch norm */
    int count;           /* of operands */
    int sources[MAX_OPERANDS];
    images operands[MAX_OPERANDS]; /* those without a source */
    float numbers[MAX_OPERANDS + MAX_PARAMETERS];
    int overwrites; /* a source that no later step needs, or -1 */
} layer_step;

typedef struct layer_job {
    const panel_loops *loops;
    layer_method method;
    convolution_geometry shape; /* a product has one line of pixels, and a depthwise layer one group */
    int64_t taps, depth;        /* of the weight: its pixels, and the rows of a packed panel */
    int64_t panels;             /* in a group */
    matrix weight;              /* a row for each output */
    const float *packed, *bias;
    images x, out;
    const float *bounds; /* NULL, or those of a relu or hardtanh that the loops apply in place of a step */
    int step_count;
    layer_step steps[LAYER_STEPS];
    /* The rest is for tasks.c. */
    window_axis down, across; /* of the windows */
    unfolding planes;
    int64_t channels; /* of the input */
    int64_t windows, block, parts;
    const float *padding; /* the channels of a pixel outside the image */
    _Atomic bool *has_overflowed;
} layer_job;

/* ---- pack.c ---- */

static inline int64_t panel_size(const layer_job *job) {
    return job->depth * job->loops->columns;
}

/* The elements that pack_panel needs as its `room`. */
int64_t pack_room(const layer_job *job);

/* Packs one of the panels, which are numbered through all groups. */
void pack_panel(const layer_job *job, int64_t index, float *out, float *room);

moth_status pack_all(moth_call *call, const layer_job *job, float *out);

/* ---- steps.c ---- */

/* Some pixels of one image, and some of their channels. */
typedef struct patch {
    int64_t image, pixel, pixels, channel, channels;
    int64_t width; /* of their tile */
} patch;

enum { MOST_COLUMNS = 2 * LANES, STEP_ROWS = 64 };

/* The elements that steps_finish needs as its `room`. */
enum { STEP_ROOM = (LAYER_STEPS + MAX_OPERANDS) * STEP_ROWS * MOST_COLUMNS };

/* A contiguous tensor, broadcast to the shape of a layer's result. */
images images_of(const moth_tensor *x, bool is_product, bool is_channels_last);

/* An optional tensor's `count` elements, or else zeros, and then a panel's width of zeros. */
moth_status read_channels(moth_call *call, const moth_value *given, int64_t count, float **elements);

bool steps_accept(head_kind head, const layer_op *step, const moth_tensor *out);
moth_status steps_prepare(moth_call *call, const layer *source, bool is_product, layer_job *job);

/* Applies the steps to a tile, which it overwrites, and stores the result. */
void steps_finish(const layer_job *job, float *tile, patch where, float *room);

/* ---- tasks.c ---- */

/* Leaves `*is_done` false if Winograd's method has met a number that is not finite. */
moth_status tasks_run(moth_call *call, layer_job *job, bool *is_done);

#endif
