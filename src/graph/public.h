/* The part of moth.h that is about graphs. */
#ifndef MOTH_GRAPH_PUBLIC_H
#define MOTH_GRAPH_PUBLIC_H

#include "moth.h"

/* ---- Saved graphs ---- */

/* What moth.save wrote to a .mothgraph file. It needs no Lua state. Any context may run it, and several at
 * once, unless it writes to its constants. */
typedef struct moth_graph moth_graph;

typedef struct moth_graph_input {
    const moth_device *device; /* NULL if the input is a number, and then the rest is zero */
    moth_dtype dtype;
    int ndim;
    int64_t shape[MOTH_MAX_DIMS];
} moth_graph_input;

/* Each reads a graph, from a file or from its bytes, which it does not keep. Unless `device` is NULL, it
 * takes the place of every device in the file. */
MOTH_API moth_status moth_graph_load(moth_context *context, const char *path, const moth_device *device,
                                     moth_graph **graph);
MOTH_API moth_status moth_graph_decode(moth_context *context, const void *bytes, size_t size,
                                       const moth_device *device, moth_graph **graph);
/* Accepts NULL. */
MOTH_API void moth_graph_free(moth_graph *graph);

MOTH_API int moth_graph_input_count(const moth_graph *graph);
MOTH_API int moth_graph_output_count(const moth_graph *graph);
/* Counts from 0, and gives NULL if there is no such input. */
MOTH_API const moth_graph_input *moth_graph_input_at(const moth_graph *graph, int index);

/* `outputs` has room for each output. The caller releases them; after a failure there are none. */
MOTH_API moth_status moth_graph_run(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                                    int count, moth_value *outputs);

#endif
