/* A game whose path search takes longer than a frame. It runs the search in slices of time, or on a worker,
 * while the frames go on. All of Moth's parallel work is on the game's own job system.
 * usage: paths FILE.mothgraph slices|worker */
#include "jobs.h"

#include <math.h>
#include <moth.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { SIZE = 320, SEARCHES = 3 };
static const double SLICE_SECONDS = 0.001;

static float cost[SIZE][SIZE], goals[SIZE][SIZE];

/* The frames read one field, while a search writes the other. */
static float fields[2][SIZE][SIZE];
static int shown;

typedef struct search {
    moth_context *context;
    moth_graph *graph;
    moth_value inputs[2], output;
    moth_status status;
} search;

/* ---- The game ---- */

static struct { int row, column; } monster;
static int frames;

/* The monster takes a step towards the player, by the latest field. The wait stands for the rendering. */
static void play_frame(void) {
    float(*field)[SIZE] = fields[shown];
    int row = monster.row, column = monster.column;
    if (row + 1 < SIZE && field[row + 1][column] < field[row][column])
        monster.row++;
    else if (column + 1 < SIZE && field[row][column + 1] < field[row][column])
        monster.column++;
    frames++;
    nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}

/* Every eighth column is a wall, with a door in every fifth row. */
static void draw_map(int player) {
    for (int row = 0; row < SIZE; row++) {
        for (int column = 0; column < SIZE; column++) {
            cost[row][column] = column % 8 == 7 && row % 5 != 0 ? INFINITY : 1;
            goals[row][column] = row == player && column == player ? 0 : INFINITY;
        }
    }
}

static void report(int player) {
    int reached = 0;
    double total = 0;
    for (int row = 0; row < SIZE; row++) {
        for (int column = 0; column < SIZE; column++) {
            float distance = fields[shown][row][column];
            reached += isfinite(distance) ? 1 : 0;
            total += isfinite(distance) ? distance : 0;
        }
    }
    printf("player at %d: %d cells reached, total distance %.0f, after %d frames\n", player, reached, total,
           frames);
}

/* ---- The two ways to search ---- */

static moth_status search_in_slices(search *self) {
    MOTH_TRY(moth_graph_begin(self->context, self->graph, self->inputs, 2, &self->output, 1));
    for (bool done = false; !done;) {
        play_frame();
        MOTH_TRY(moth_graph_advance(self->context, SLICE_SECONDS, &done));
    }
    return MOTH_OK;
}

static void run_graph(void *work, int index) {
    search *self = work;
    (void)index;
    self->status = moth_graph_run_into(self->context, self->graph, self->inputs, 2, &self->output, 1);
}

/* The context, the inputs and the buffer are the worker's until the job is done. */
static moth_status search_on_a_worker(search *self) {
    batch job = {run_graph, self, 1};
    jobs_post(&job);
    do {
        play_frame();
    } while (!jobs_are_done(&job));
    return self->status;
}

/* ---- Starting and ending ---- */

static moth_status borrow(moth_context *context, float (*map)[SIZE], moth_value *value) {
    moth_value_release(value);
    moth_tensor *made;
    MOTH_TRY(moth_tensor_borrow(context, map, MOTH_FLOAT32, 2, (int64_t[]){SIZE, SIZE}, NULL, &made));
    *value = (moth_value){.kind = MOTH_KIND_TENSOR, .tensor = made};
    return MOTH_OK;
}

static moth_status play(search *self, const char *path, moth_status (*run)(search *self)) {
    MOTH_TRY(moth_graph_load(self->context, path, NULL, &self->graph));
    MOTH_TRY(borrow(self->context, cost, &self->inputs[0]));
    MOTH_TRY(borrow(self->context, goals, &self->inputs[1]));
    for (int player = 100; player <= 100 * SEARCHES; player += 100) {
        draw_map(player);
        MOTH_TRY(borrow(self->context, fields[!shown], &self->output));
        MOTH_TRY(run(self));
        shown = !shown;
        report(player);
    }
    return MOTH_OK;
}

static moth_status play_with_moth(const char *path, moth_status (*run)(search *self)) {
    moth_config config = {.threads = JOB_WORKERS + 1, .parallel_for = jobs_parallel_for};
    search self = {.context = moth_init(&config) == MOTH_OK ? moth_context_new() : NULL};
    moth_status status = self.context ? play(&self, path, run) : MOTH_NO_MEMORY;
    if (status != MOTH_OK)
        fprintf(stderr, "%s\n", self.context ? moth_error(self.context) : "out of memory");
    moth_value_release(&self.inputs[0]);
    moth_value_release(&self.inputs[1]);
    moth_value_release(&self.output);
    moth_graph_free(self.graph);
    moth_context_free(self.context);
    MOTH_TRY(moth_shutdown());
    return status;
}

int main(int argc, char **argv) {
    bool in_slices = argc == 3 && strcmp(argv[2], "slices") == 0;
    if (!in_slices && (argc != 3 || strcmp(argv[2], "worker") != 0)) {
        fprintf(stderr, "usage: paths FILE.mothgraph slices|worker\n");
        return 2;
    }
    bool has_workers = jobs_start();
    if (!has_workers)
        fprintf(stderr, "cannot start the workers\n");
    bool played =
        has_workers && play_with_moth(argv[1], in_slices ? search_in_slices : search_on_a_worker) == MOTH_OK;
    jobs_stop();
    return !played;
}
