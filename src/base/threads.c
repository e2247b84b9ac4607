/* The one pool of threads, shared by all contexts and kernels. Workers start on first need. The caller takes
 * tasks too, so a job finishes even if no worker could start, or if a fork left them behind. A host's
 * parallel-for takes the place of the pool. */
#include "threads.h"

#include "moth.h"
#include "os.h"

#include <stdatomic.h>

/* A worker looks out for the next job this long before it sleeps: waking it costs as much as a small job. */
static const double SPIN_SECONDS = 200e-6;

/* A thread's rounding and flushing to zero. On Windows, fesetenv may leave out those of SSE. */
#ifdef __x86_64__
typedef unsigned float_modes;
#define get_float_modes(modes) (*(modes) = __builtin_ia32_stmxcsr())
#define set_float_modes(modes) __builtin_ia32_ldmxcsr(*(modes))
#else
#include <fenv.h>
typedef fenv_t float_modes;
#define get_float_modes fegetenv
#define set_float_modes fesetenv
#endif

typedef struct job {
    void (*task)(void *data, int64_t index);
    void *data;
    int64_t count;
    float_modes modes; /* the caller's, on which the bits depend */
    _Atomic int64_t next;
    int vacancies;      /* how many more workers may join; guarded by the mutex */
    atomic_int helpers; /* how many are in it */
} job;

static os_mutex mutex = OS_MUTEX;
static os_condition posted = OS_CONDITION;
static job *current;
static atomic_uint jobs_posted;
static os_thread worker_threads[MAX_WORKERS];
static int workers;
static bool stopping, has_warned;
static parallel_for host_run;
static void *host_data;
static _Thread_local bool is_in_host_job; /* where a wait for further jobs might never end */

static void take_tasks(job *work) {
    for (int64_t i; (i = atomic_fetch_add(&work->next, 1)) < work->count;)
        work->task(work->data, i);
}

/* The thread is the host's, and so gets its floating-point environment back. */
static void take_tasks_for_host(void *work, int index) {
    (void)index;
    float_modes own;
    get_float_modes(&own);
    set_float_modes(&((job *)work)->modes);
    is_in_host_job = true;
    take_tasks(work);
    is_in_host_job = false;
    set_float_modes(&own);
}

void threads_configure(parallel_for run, void *data) {
    host_run = run;
    host_data = data;
}

static void *worker(void *unused) {
    (void)unused;
    bool last = false;
    for (unsigned seen = 0; !last;) {
        for (double until = os_clock() + SPIN_SECONDS; jobs_posted == seen && os_clock() < until;)
            os_yield();
        os_lock(&mutex);
        while (jobs_posted == seen)
            os_wait(&posted, &mutex);
        seen = jobs_posted;
        last = stopping;
        job *work = current && current->vacancies > 0 ? current : NULL;
        if (work) {
            work->vacancies--;
            work->helpers++;
        }
        os_unlock(&mutex);
        if (work) {
            set_float_modes(&work->modes);
            take_tasks(work);
            work->helpers--;
        }
    }
    return NULL;
}

static void forget_workers(void) {
    mutex = (os_mutex)OS_MUTEX;
    posted = (os_condition)OS_CONDITION;
    current = NULL;
    workers = 0;
}

static void start_workers(int wanted) {
    static bool watching_forks;
    if (!watching_forks)
        watching_forks = os_after_fork(forget_workers);
    while (workers < wanted && os_thread_start(&worker_threads[workers], worker))
        workers++;
    if (workers < wanted && !has_warned)
        moth_log(MOTH_LOG_WARNING, "the system started only %d of %d threads", workers, wanted);
    has_warned |= workers < wanted;
}

void threads_stop(void) {
    os_lock(&mutex);
    stopping = true;
    jobs_posted++;
    os_wake_all(&posted);
    os_unlock(&mutex);
    while (workers > 0)
        os_thread_join(worker_threads[--workers]);
    stopping = has_warned = false;
}

/* Gives false if the pool has another job, which leaves this one to its caller. */
static bool post(job *work) {
    get_float_modes(&work->modes);
    os_lock(&mutex);
    bool idle = !current;
    if (idle) {
        if (workers < work->vacancies)
            start_workers(work->vacancies);
        current = work;
        jobs_posted++;
        os_wake_all(&posted);
    }
    os_unlock(&mutex);
    return idle;
}

void threads_run(int most, int64_t count, void (*task)(void *data, int64_t index), void *data) {
    int threads = count < most ? (int)count : most;
    job work = {.task = task, .data = data, .count = count, .vacancies = threads - 1};
    if (threads > 1 && host_run && !is_in_host_job) {
        get_float_modes(&work.modes);
        host_run(host_data, threads, take_tasks_for_host, &work);
        return;
    }
    if (threads < 2 || host_run || !post(&work)) {
        for (int64_t i = 0; i < count; i++)
            task(data, i);
        return;
    }
    take_tasks(&work);
    os_lock(&mutex);
    current = NULL;
    os_unlock(&mutex);
    while (work.helpers > 0)
        os_yield();
}
