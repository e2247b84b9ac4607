#include "watch.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#ifdef WITH_PMIX
#include <pmix.h>

static bool exists(pid_t process) {
    return kill(process, 0) == 0 || errno != ESRCH;
}

/* Open MPI 4 gives no state for a rank that has ended, nor for one of this host that has closed its output.
 * In a container, the launcher's process ids may mean nothing. */
static bool has_ended(const pmix_proc_info_t *other, const pmix_proc_info_t *own) {
    if (other->state != PMIX_PROC_STATE_UNDEF || other->pid <= 0 || !other->hostname || !own->hostname)
        return other->state >= PMIX_PROC_STATE_TERMINATED;
    return strcmp(other->hostname, own->hostname) != 0 || (exists(own->pid) && !exists(other->pid));
}

/* Open MPI 4 puts each row of the table in a pmix_info_t. */
static const pmix_proc_info_t *row_of(const pmix_data_array_t *table, size_t index) {
    return table->type == PMIX_INFO ? ((pmix_info_t *)table->array)[index].value.data.pinfo
                                    : (pmix_proc_info_t *)table->array + index;
}

static int find_ended_in(const pmix_data_array_t *table, pmix_rank_t rank) {
    const pmix_proc_info_t *own = NULL;
    for (size_t i = 0; i < table->size; i++)
        own = row_of(table, i)->proc.rank == rank ? row_of(table, i) : own;
    for (size_t i = 0; own && i < table->size; i++) {
        if (has_ended(row_of(table, i), own))
            return (int)row_of(table, i)->proc.rank;
    }
    return -1;
}

/* Gives a rank that the launcher knows to have ended, or -1. It asks on the connection that MPI_Init opens.
 */
static int find_ended(void) {
    char *job = getenv("PMIX_NAMESPACE"), *rank = getenv("PMIX_RANK");
    pmix_info_t qualifiers[] = {{PMIX_NSPACE, .value = {PMIX_STRING, .data.string = job}},
                                {PMIX_QUERY_REFRESH_CACHE, .value = {PMIX_BOOL, .data.flag = true}}};
    pmix_query_t query = {(char *[]){PMIX_QUERY_PROC_TABLE, NULL}, qualifiers, 2};
    pmix_info_t *answers = NULL;
    size_t count = 0;
    int ended = -1;
    if (!job || !rank || !PMIx_Initialized() || PMIx_Query_info(&query, 1, &answers, &count) != PMIX_SUCCESS)
        return -1;
    if (count > 0 && PMIX_CHECK_KEY(answers, PMIX_QUERY_PROC_TABLE) && answers->value.type == PMIX_DATA_ARRAY)
        ended = find_ended_in(answers->value.data.darray, (pmix_rank_t)strtoul(rank, NULL, 10));
    PMIX_INFO_FREE(answers, count);
    return ended;
}
#else
static int find_ended(void) {
    return -1;
}
#endif

static pthread_t watcher;
static sem_t stopped;
static double limit;

static bool stops_within_a_second(void) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec++;
    return sem_timedwait(&stopped, &until) == 0;
}

static void *watch_init(void *unused) {
    for (int seconds = 1; !stops_within_a_second(); seconds++) {
        int ended = find_ended();
        if (ended < 0 && (limit == 0 || seconds < limit))
            continue;
        fflush(stdout);
        if (ended < 0)
            fprintf(stderr, "moth: distributed: " LATE_START "\n", limit);
        else
            fprintf(stderr,
                    "moth: distributed: rank %d has ended without using moth.distributed, while others wait "
                    "for it\n",
                    ended);
        sleep(2); /* lets the other ranks stop asking: mpirun deadlocks if a query reaches it as it ends */
        _exit(1);
    }
    return unused;
}

static _Atomic(const char *) moving_op;
static atomic_uint changes; /* of that */
static atomic_int grace;    /* in seconds */
static int own_rank;

void watch_transfer(const char *op) {
    changes++;
    grace = 0;
    moving_op = op;
}

void watch_extend(void) {
    changes++;
    grace = 30;
}

/* Ends the process if a transfer passes the limit. The thread counts its waits of one second rather than read
 * a clock, so the time for which a job was suspended does not count. */
static void *watch_moves(void *unused) {
    for (unsigned seen = 0, seconds = 0; !stops_within_a_second();) {
        const char *op = moving_op;
        unsigned now = changes;
        seconds = op && now == seen ? seconds + 1 : 0;
        seen = now;
        if (limit == 0 || seconds < limit + grace)
            continue;
        fflush(stdout);
        fprintf(
            stderr,
            "moth: distributed::%s: rank %d has not finished moving the elements within %g s, and a link may "
            "be down; " TIMEOUT " sets the limit\n",
            op, own_rank, limit);
        _exit(1);
    }
    return unused;
}

/* The thread blocks all signals, which are the host's to handle. */
static bool start(void *(*watch)(void *), double seconds) {
    sigset_t all, saved;
    limit = seconds;
    sem_init(&stopped, 0, 0);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    bool started = pthread_create(&watcher, NULL, watch, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    return started;
}

bool watch_start(double seconds) {
    return start(watch_init, seconds);
}

bool watch_transfers(double seconds, int rank) {
    own_rank = rank;
    return start(watch_moves, seconds);
}

void watch_stop(void) {
    sem_post(&stopped);
    pthread_join(watcher, NULL);
    sem_destroy(&stopped);
}
