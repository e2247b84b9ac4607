/* Runs a policy that was trained in PyTorch, with no Lua, for a crowd whose size changes in each frame. The
 * policy reads the game's array of structs, and writes into it.
 * usage: policy policy.mothgraph */
#include <math.h>
#include <moth.h>
#include <stdio.h>

enum { MEMORY = 16, MOST_AGENTS = 301, WAVE_FRAMES = 200, FRAMES = 2 * WAVE_FRAMES };
static const float DT = 0.1F;

typedef struct agent {
    float position[2], velocity[2], thrust[2], memory[MEMORY];
} agent;

static agent crowd[MOST_AGENTS];

/* The graph, and where its inputs and outputs are in a call. */
typedef struct policy {
    moth_graph *graph;
    int position, memory, thrust, next_memory;
} policy;

static moth_status load(moth_context *context, const char *path, policy *self) {
    MOTH_TRY(moth_graph_load(context, path, NULL, &self->graph));
    MOTH_TRY(moth_graph_find_input(context, self->graph, "position", &self->position));
    MOTH_TRY(moth_graph_find_input(context, self->graph, "memory", &self->memory));
    MOTH_TRY(moth_graph_find_output(context, self->graph, "thrust", &self->thrust));
    return moth_graph_find_output(context, self->graph, "next_memory", &self->next_memory);
}

/* Makes a tensor over one field of the first `count` agents. */
static moth_status borrow(moth_context *context, float *field, int count, int width, moth_value *value) {
    moth_borrow_options options = {.byte_strides = (int64_t[]){sizeof(agent), sizeof(float)}};
    value->kind = MOTH_KIND_TENSOR;
    return moth_tensor_borrow(context, field, MOTH_FLOAT32, 2, (int64_t[]){count, width}, &options,
                              &value->tensor);
}

/* The next memory takes the place of the old one. */
static moth_status run(moth_context *context, const policy *self, int count, moth_value *inputs,
                       moth_value *outputs) {
    MOTH_TRY(borrow(context, crowd->position, count, 2, &inputs[self->position]));
    MOTH_TRY(borrow(context, crowd->memory, count, MEMORY, &inputs[self->memory]));
    MOTH_TRY(borrow(context, crowd->thrust, count, 2, &outputs[self->thrust]));
    MOTH_TRY(borrow(context, crowd->memory, count, MEMORY, &outputs[self->next_memory]));
    return moth_graph_run_into(context, self->graph, inputs, 2, outputs, 2);
}

static moth_status think(moth_context *context, const policy *self, int count) {
    moth_value inputs[2] = {0}, outputs[2] = {0};
    moth_status status = run(context, self, count, inputs, outputs);
    for (int i = 0; i < 2; i++) {
        moth_value_release(&inputs[i]);
        moth_value_release(&outputs[i]);
    }
    return status;
}

/* Three agents join in each frame of a wave's first half, and the latest three leave in each of its second.
 */
static int crowd_size(int frame) {
    int phase = frame % WAVE_FRAMES;
    return 1 + 3 * (phase < WAVE_FRAMES / 2 ? phase : WAVE_FRAMES - phase);
}

/* Gives their mean distance from the origin. */
static float move(int count) {
    float total = 0;
    for (agent *each = crowd; each < crowd + count; each++) {
        for (int axis = 0; axis < 2; axis++) {
            each->velocity[axis] += DT * each->thrust[axis];
            each->position[axis] += DT * each->velocity[axis];
        }
        total += hypotf(each->position[0], each->position[1]);
    }
    return total / (float)count;
}

static moth_status play(moth_context *context, const policy *self) {
    int64_t requests = 0;
    for (int frame = 0, count = 0; frame < FRAMES; frame++) {
        for (; count < crowd_size(frame); count++)
            crowd[count] = (agent){.position = {cosf((float)(count + frame)), sinf((float)(count + frame))}};
        count = crowd_size(frame);
        if (frame == WAVE_FRAMES)
            requests = moth_memory_used(context).allocations;
        MOTH_TRY(think(context, self, count));
        float distance = move(count);
        const float *last = crowd[count - 1].thrust;
        if (frame % 60 == 0)
            printf("frame %3d: %3d agents, mean distance %.4f, last thrust %7.4f %7.4f\n", frame, count,
                   distance, last[0], last[1]);
    }
    printf("%d requests for memory in the second wave\n",
           (int)(moth_memory_used(context).allocations - requests));
    return MOTH_OK;
}

/* Gives NULL, or what went wrong. */
static const char *load_and_play(moth_context *context, const char *path, policy *self) {
    if (load(context, path, self) != MOTH_OK)
        return moth_error(context);
    if (moth_graph_input_count(self->graph) != 2 || moth_graph_output_count(self->graph) != 2)
        return "the policy must have two inputs and two outputs";
    return play(context, self) == MOTH_OK ? NULL : moth_error(context);
}

int main(int argc, char **argv) {
    policy loaded = {0};
    moth_context *context = moth_context_new();
    const char *error = argc != 2 ? "usage: policy FILE.mothgraph"
                        : context ? load_and_play(context, argv[1], &loaded)
                                  : "out of memory";
    if (error)
        fprintf(stderr, "%s\n", error);
    moth_graph_free(loaded.graph);
    moth_context_free(context);
    return error != NULL;
}
