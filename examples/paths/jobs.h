/* A small job system, which stands in for an engine's. It knows nothing of Moth. */
#ifndef PATHS_JOBS_H
#define PATHS_JOBS_H

#include <stdbool.h>

enum { JOB_WORKERS = 3 };

/* The calls job(work, 0) to job(work, count - 1). The other fields start at 0. */
typedef struct batch {
    void (*job)(void *work, int index);
    void *work;
    int count, started, finished;
    struct batch *next;
} batch;

/* Gives false if a worker could not start. jobs_stop follows in any case. */
bool jobs_start(void);
void jobs_stop(void);

/* The batch must stay until it is done. */
void jobs_post(batch *self);
bool jobs_are_done(const batch *self);

/* Posts a batch, helps with it and waits for it. A job may call this too. */
void jobs_parallel_for(void *unused, int count, void (*job)(void *work, int index), void *work);

#endif
