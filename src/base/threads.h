/* The one pool of worker threads, or the host's job system in its place. */
#ifndef MOTH_THREADS_H
#define MOTH_THREADS_H

#include <stdint.h>

enum { MAX_WORKERS = 63 };

typedef void (*parallel_for)(void *data, int count, void (*job)(void *work, int index), void *work);

/* Takes moth_config's `parallel_for`, or NULL for the pool. */
void threads_configure(parallel_for run, void *data);

/* Runs `count` tasks on at most so many threads, the caller's included. */
void threads_run(int most, int64_t count, void (*task)(void *data, int64_t index), void *data);

/* Ends the workers, and waits for them. */
void threads_stop(void);

#endif
