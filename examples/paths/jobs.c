#include "jobs.h"

#include <pthread.h>
#include <stddef.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static batch *waiting; /* those with jobs that have not started */
static pthread_t workers[JOB_WORKERS];
static int worker_count;
static bool stopping;

/* The caller holds the mutex, which this gives up for the time of the job. */
static void run_next_job(batch *self) {
    int index = self->started++;
    if (self->started == self->count) {
        batch **link = &waiting;
        while (*link != self)
            link = &(*link)->next;
        *link = self->next;
    }
    pthread_mutex_unlock(&mutex);
    self->job(self->work, index);
    pthread_mutex_lock(&mutex);
    if (++self->finished == self->count)
        pthread_cond_broadcast(&changed);
}

static void *serve(void *unused) {
    pthread_mutex_lock(&mutex);
    while (!stopping) {
        if (waiting)
            run_next_job(waiting);
        else
            pthread_cond_wait(&changed, &mutex);
    }
    pthread_mutex_unlock(&mutex);
    return unused;
}

bool jobs_start(void) {
    while (worker_count < JOB_WORKERS && pthread_create(&workers[worker_count], NULL, serve, NULL) == 0)
        worker_count++;
    return worker_count == JOB_WORKERS;
}

void jobs_stop(void) {
    pthread_mutex_lock(&mutex);
    stopping = true;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
    while (worker_count > 0)
        pthread_join(workers[--worker_count], NULL);
}

void jobs_post(batch *self) {
    pthread_mutex_lock(&mutex);
    self->next = waiting;
    waiting = self;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
}

bool jobs_are_done(const batch *self) {
    pthread_mutex_lock(&mutex);
    bool done = self->finished == self->count;
    pthread_mutex_unlock(&mutex);
    return done;
}

void jobs_parallel_for(void *unused, int count, void (*job)(void *work, int index), void *work) {
    (void)unused;
    batch own = {job, work, count};
    jobs_post(&own);
    pthread_mutex_lock(&mutex);
    while (own.started < count)
        run_next_job(&own);
    while (own.finished < count)
        pthread_cond_wait(&changed, &mutex);
    pthread_mutex_unlock(&mutex);
} /* NOLINT(clang-analyzer-core.StackAddressEscape): its last job took the batch off the list */
