/* A simulation that owns its memory and its threads. It plays a run on several workers, and then replays it
 * from the recorded input on one. Every frame must come out the same, bit for bit.
 *
 * usage: engine SCRIPT [FRAMES [WORKERS [FLOCKS [REPLAYS]]]]
 *
 * Each run starts Moth and shuts it down. */
#include "flock.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BIRDS = 1000, MOST_FRAMES = 100000, MOST_WORKERS = 64, MOST_FLOCKS = 64 };

/* All that a replay needs, and what it must come to. */
typedef struct recording {
    const char *script;
    int frames, flocks;
    float pointer[MOST_FRAMES][2];
    uint64_t digests[MOST_FRAMES];
} recording;

typedef struct world {
    flock flocks[MOST_FLOCKS];
    int count;
    float target[2];
    pthread_barrier_t frame_begins, frame_ends;
    atomic_int next; /* the flock that the next free worker takes */
    atomic_bool failed;
    bool over;
} world;

/* A flock goes to whichever worker is free, so its Lua state moves between threads. */
static void *work(void *data) {
    world *self = data;
    for (pthread_barrier_wait(&self->frame_begins); !self->over; pthread_barrier_wait(&self->frame_begins)) {
        for (int i; (i = self->next++) < self->count;) {
            if (!flock_step(&self->flocks[i], self->target))
                self->failed = true;
        }
        pthread_barrier_wait(&self->frame_ends);
    }
    return NULL;
}

/* FNV-1a, of all birds. */
static uint64_t digest(const world *self) {
    uint64_t hash = UINT64_C(14695981039346656037);
    for (const flock *each = self->flocks; each < self->flocks + self->count; each++) {
        const unsigned char *bytes = (const unsigned char *)each->birds;
        for (size_t i = 0; i < (size_t)each->count * sizeof(bird); i++)
            hash = (hash ^ bytes[i]) * UINT64_C(1099511628211);
    }
    return hash;
}

/* The flocks aim between the pointer and their common centre, which is summed in a fixed order. */
static bool advance(world *self, const float pointer[2], bool hatching) {
    for (int axis = 0; axis < 2; axis++) {
        self->target[axis] = pointer[axis] / 2;
        for (int i = 0; i < self->count; i++)
            self->target[axis] += self->flocks[i].centre[axis] / (float)(2 * self->count);
    }
    for (int i = 0; hatching && i < self->count; i++) {
        if (!flock_grow(&self->flocks[i], BIRDS))
            return false;
    }
    self->next = 0;
    pthread_barrier_wait(&self->frame_begins);
    pthread_barrier_wait(&self->frame_ends);
    return !self->failed;
}

static bool play_frames(world *self, recording *run, bool replaying) {
    for (int frame = 0; frame < run->frames; frame++) {
        for (int axis = 0; axis < 2 && !replaying; axis++) /* a player, who is never the same twice */
            run->pointer[frame][axis] = (float)(clock() % 100);
        if (!advance(self, run->pointer[frame], frame == 0 || frame == run->frames / 2))
            return false;
        if (replaying && run->digests[frame] != digest(self)) {
            fprintf(stderr, "engine: the replay differs at frame %d\n", frame + 1);
            return false;
        }
        run->digests[frame] = digest(self);
    }
    return true;
}

static bool play_on_workers(world *self, recording *run, int workers, bool replaying) {
    pthread_t threads[MOST_WORKERS];
    pthread_barrier_init(&self->frame_begins, NULL, (unsigned)workers + 1);
    pthread_barrier_init(&self->frame_ends, NULL, (unsigned)workers + 1);
    for (int i = 0; i < workers; i++) {
        if (pthread_create(&threads[i], NULL, work, self) != 0) {
            fputs("engine: cannot start a worker\n", stderr);
            exit(1);
        }
    }
    bool played = play_frames(self, run, replaying);
    self->over = true;
    pthread_barrier_wait(&self->frame_begins);
    for (int i = 0; i < workers; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&self->frame_begins);
    pthread_barrier_destroy(&self->frame_ends);
    return played;
}

static void write_log(void *stream, moth_log_level level, const char *message) {
    if (level != MOTH_LOG_INFO)
        fprintf(stream, "engine: %s\n", message);
}

/* The engine has its own workers, so Moth gets no threads. */
static bool play(recording *run, int workers, bool replaying) {
    account own = {0}, moths = {0};
    moth_config config = {.allocator = {memory_allocate, memory_release, &moths},
                          .max_bytes = 64 << 20,
                          .threads = 1,
                          .log = write_log,
                          .log_data = stderr};
    world self = {0};
    bool played = moth_init(&config) == MOTH_OK;
    for (; played && self.count < run->flocks; self.count++)
        played = flock_open(&self.flocks[self.count], &own, run->script, (uint64_t)self.count);
    played = played && play_on_workers(&self, run, workers, replaying);
    for (int i = 0; i < self.count; i++)
        flock_close(&self.flocks[i]);
    played &= moth_shutdown() == MOTH_OK;
    if (played)
        printf("%s %d frames on %d worker%s: digest %016" PRIx64
               ", %lld requests from Moth, %lld bytes left\n",
               replaying ? "Replayed" : "Played", run->frames, workers, workers > 1 ? "s" : "",
               run->digests[run->frames - 1], moths.requests, moths.bytes + own.bytes);
    return played && !moths.bytes && !own.bytes;
}

/* Gives 0 unless the word, if there is one, is a number from 1 to `most`. */
static int number_at(char **argv, int argc, int index, int usual, int most) {
    char *end = "";
    long number = index < argc ? strtol(argv[index], &end, 10) : usual;
    return !*end && number >= 1 && number <= most ? (int)number : 0;
}

int main(int argc, char **argv) {
    static recording run;
    run.script = argv[1];
    run.frames = number_at(argv, argc, 2, 600, MOST_FRAMES);
    int workers = number_at(argv, argc, 3, 4, MOST_WORKERS);
    run.flocks = number_at(argv, argc, 4, 8, MOST_FLOCKS);
    int replays = number_at(argv, argc, 5, 1, INT32_MAX);
    if (argc < 2 || argc > 6 || !run.frames || !workers || !run.flocks || !replays) {
        fprintf(stderr,
                "usage: engine SCRIPT [FRAMES [WORKERS [FLOCKS [REPLAYS]]]], with at most %d frames, %d "
                "workers and %d flocks\n",
                MOST_FRAMES, MOST_WORKERS, MOST_FLOCKS);
        return 2;
    }
    bool same = play(&run, workers, false);
    for (int i = 0; same && i < replays; i++)
        same = play(&run, 1, true);
    return !same;
}
