/* Packing a weight into panels of outputs. A panel has a row for each tap, or each of Winograd's points, and
 * within that for each input channel. Its columns beyond the outputs are zeros. */
#include "job.h"

#include <string.h>

enum { TOGETHER = 16 }; /* input channels, whose taps are put in order in the first cache */

int64_t pack_room(const layer_job *job) {
    return TOGETHER * job->taps * job->loops->columns;
}

void pack_panel(const layer_job *job, int64_t index, float *out, float *room) {
    const panel_loops *run = job->loops;
    const int64_t columns = run->columns, inputs = job->shape.inputs, taps = job->taps;
    int64_t first = index % job->panels * columns, count = smaller(columns, job->shape.outputs - first);
    const float *weights = (const float *)job->weight.data +
                           (index / job->panels * job->shape.outputs + first) * job->weight.row_stride;
    if (count < columns) {
        memset(out, 0, (size_t)panel_size(job) * sizeof *out);
        memset(room, 0, (size_t)pack_room(job) * sizeof *room);
    }
    if (job->weight.column_stride != 1) {
        run->copy(out, columns, weights, job->weight.column_stride, job->depth, count);
    } else if (taps == 1 || inputs == 1 || job->method == METHOD_PLANES) {
        run->transpose(out, columns, weights, job->weight.row_stride, count, job->depth);
    } else {
        for (int64_t input = 0; input < inputs; input += TOGETHER, out += TOGETHER * columns) {
            int64_t channels = smaller(TOGETHER, inputs - input);
            run->transpose(room, columns, weights + input * taps, job->weight.row_stride, count,
                           channels * taps);
            if (HAS_WINDOWS && job->method == METHOD_WINOGRAD)
                BEST_LEVEL(window_loops)->winograd_weights(out, inputs * columns, room, channels);
            for (int64_t tap = 0; job->method != METHOD_WINOGRAD && tap < taps; tap++)
                run->copy(out + tap * inputs * columns, columns, room + tap * columns, taps * columns,
                          channels, columns);
        }
    }
}

typedef struct packer {
    const layer_job *job;
    float *out;
} packer;

static void pack_task(const void *data, int64_t index, void *scratch) {
    const packer *self = data;
    pack_panel(self->job, index, self->out + index * panel_size(self->job), scratch);
}

moth_status pack_all(moth_call *call, const layer_job *job, float *out) {
    int64_t count = job->shape.groups * job->panels;
    return cpu_for_uncleared_tasks(call, count, threads_for(call, 2.0 * (double)(count * panel_size(job))),
                                   (double)pack_room(job) * sizeof *out, pack_task, &(packer){job, out});
}
