/* The one pool of threads, shared by all contexts and kernels. Workers start on first need. The caller takes
 * tasks too, so a job finishes even if no worker could start, or if a fork left them behind. */
#include "context.h"
#include "os.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

enum { MAX_WORKERS = 63 };

/* A worker looks out for the next job this long before it sleeps: waking it costs as much as a small job. */
static const double SPIN_SECONDS = 200e-6;

typedef struct job {
    void (*task)(void *data, int64_t index);
    void *data;
    int64_t count;
    _Atomic int64_t next;
    int vacancies;      /* how many more workers may join; guarded by the mutex */
    atomic_int helpers; /* how many are in it */
} job;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static job *current;
static atomic_uint jobs_posted;
static int workers;

static void take_tasks(job *work) {
    for (int64_t i; (i = atomic_fetch_add(&work->next, 1)) < work->count;)
        work->task(work->data, i);
}

static void *worker(void *unused) {
    (void)unused;
    for (unsigned seen = 0;;) {
        for (double until = os_clock() + SPIN_SECONDS; jobs_posted == seen && os_clock() < until;)
            sched_yield();
        pthread_mutex_lock(&mutex);
        while (jobs_posted == seen)
            pthread_cond_wait(&posted, &mutex);
        seen = jobs_posted;
        job *work = current && current->vacancies > 0 ? current : NULL;
        if (work) {
            work->vacancies--;
            work->helpers++;
        }
        pthread_mutex_unlock(&mutex);
        if (work) {
            take_tasks(work);
            work->helpers--;
        }
    }
    return NULL;
}

static void forget_workers(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    posted = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    current = NULL;
    workers = 0;
}

/* Workers block all signals, which are the host's to handle. */
static void start_workers(int wanted) {
    static bool watching_forks;
    if (!watching_forks)
        watching_forks = pthread_atfork(NULL, NULL, forget_workers) == 0;
    sigset_t all, saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    for (pthread_t thread; workers < wanted && pthread_create(&thread, NULL, worker, NULL) == 0; workers++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
}

/* Gives false if the pool has another job, which leaves this one to its caller. */
static bool post(job *work) {
    pthread_mutex_lock(&mutex);
    bool idle = !current;
    if (idle) {
        if (workers < work->vacancies)
            start_workers(work->vacancies);
        current = work;
        jobs_posted++;
        pthread_cond_broadcast(&posted);
    }
    pthread_mutex_unlock(&mutex);
    return idle;
}

int moth_call_threads(const moth_call *call) {
    return call->context->threads > MAX_WORKERS ? MAX_WORKERS + 1 : call->context->threads;
}

void moth_call_parallel(const moth_call *call, int64_t count, void (*task)(void *data, int64_t index),
                        void *data) {
    int threads = count < moth_call_threads(call) ? (int)count : moth_call_threads(call);
    job work = {.task = task, .data = data, .count = count, .vacancies = threads - 1};
    if (threads < 2 || !post(&work)) {
        for (int64_t i = 0; i < count; i++)
            task(data, i);
        return;
    }
    take_tasks(&work);
    pthread_mutex_lock(&mutex);
    current = NULL;
    pthread_mutex_unlock(&mutex);
    while (work.helpers > 0)
        sched_yield();
}
