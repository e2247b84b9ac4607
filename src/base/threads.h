/* The one pool of worker threads. */
#ifndef MOTH_THREADS_H
#define MOTH_THREADS_H

#include <stdint.h>

enum { MAX_WORKERS = 63 };

/* Runs `count` tasks on at most so many threads, of which the caller's is one. */
void threads_run(int most, int64_t count, void (*task)(void *data, int64_t index), void *data);

/* Ends the workers, and waits for them. */
void threads_stop(void);

#endif
