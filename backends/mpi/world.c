#include "world.h"

#include "watch.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { INTENT_TAG = 1, DEFAULT_TIMEOUT = 1800, DEFAULT_START_TIMEOUT = 300 };

/* A wait that has gone on for this many seconds leaves the processor to others. */
static const double SPIN_SECONDS = 0.001;

static const char ENDED[] = "ended";

place world;

static struct {
    bool joined, broken, is_watched;
    pid_t starter;
    double timeout, start_timeout;
    /* MPI may still have these after a wait has timed out, so they last until it ends. */
    intent own, *heard;
    MPI_Request *requests;
} state;

moth_status world_check(const moth_call *call, int code) {
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    if (code == MPI_SUCCESS)
        return MOTH_OK;
    MPI_Error_string(code, text, &length);
    return moth_fail(call, "MPI failed on rank %d: %s", world.rank, text);
}

double world_timeout(void) {
    return state.timeout;
}

moth_status world_settle(moth_status status) {
    state.broken |= status != MOTH_OK;
    return status == MOTH_OK ? MOTH_OK : MOTH_ERROR; /* MOTH_NO_MEMORY would have this rank alone try again */
}

static bool takes_part(int rank) {
    return rank != world.rank && (state.own.peer == EVERYONE || state.own.peer == rank);
}

static int listen_to(int rank, MPI_Request *request) {
    return MPI_Irecv(&state.heard[rank], sizeof(intent), MPI_BYTE, rank, INTENT_TAG, world.comm, request);
}

/* Each rank has two requests: to hear it, and to tell it. */
static int post(int rank) {
    MPI_Request *pair = state.requests + (ptrdiff_t)2 * rank;
    pair[0] = pair[1] = MPI_REQUEST_NULL;
    if (!takes_part(rank))
        return MPI_SUCCESS;
    int code = listen_to(rank, pair);
    return code ? code
                : MPI_Isend(&state.own, sizeof(intent), MPI_BYTE, rank, INTENT_TAG, world.comm, pair + 1);
}

static int post_all(const intent *own) {
    int code = MPI_SUCCESS;
    state.own = *own;
    for (int rank = 0; rank < world.size && !code; rank++)
        code = post(rank);
    return code;
}

/* Waits for any request, and sets `*done` to it; to MPI_UNDEFINED if none is left; or to -1 at the deadline.
 */
static int wait_any(int count, MPI_Request *requests, double start, double seconds, int *done) {
    for (int ready = false;;) {
        int code = MPI_Testany(count, requests, done, &ready, MPI_STATUS_IGNORE);
        double waited = MPI_Wtime() - start;
        if (code || ready)
            return code;
        if (seconds > 0 && waited > seconds) {
            *done = -1;
            return MPI_SUCCESS;
        }
        if (waited > SPIN_SECONDS)
            nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
    }
}

static moth_status fail_late(const moth_call *call) {
    int late = 0;
    while (state.requests[late] == MPI_REQUEST_NULL)
        late++;
    return moth_fail(call, "rank %d has waited %g s for rank %d; %s sets the limit", world.rank,
                     state.timeout, late / 2, TIMEOUT);
}

/* Fails at once if a rank is in no meeting of the same ranks, as the others may then never come. */
static moth_status hear_all(const moth_call *call) {
    for (double start = MPI_Wtime();;) {
        int done;
        MOTH_TRY(world_check(call, wait_any(2 * world.size, state.requests, start, state.timeout, &done)));
        if (done == MPI_UNDEFINED)
            return MOTH_OK;
        if (done < 0)
            return fail_late(call);
        if (done % 2)
            continue;
        const intent *other = &state.heard[done / 2];
        if (strcmp(other->op, ENDED) == 0)
            return moth_fail(call, "rank %d has ended, while rank %d waits for it here", done / 2,
                             world.rank);
        if ((other->peer == EVERYONE) != (state.own.peer == EVERYONE))
            return moth_fail(call, "the ranks disagree: rank %d calls %s, and rank %d calls %s", world.rank,
                             state.own.op, done / 2, other->op);
    }
}

/* All that took part have heard the same, so they all fail or none does, and they stay in step. */
moth_status world_meet(const moth_call *call, intent *own) {
    if (!state.joined)
        return moth_fail(call, "MPI has been finalized");
    if (state.broken)
        return moth_fail(call, "an earlier failure has left rank %d out of step with the others", world.rank);
    MOTH_TRY(world_settle(world_check(call, post_all(own))));
    MOTH_TRY(world_settle(hear_all(call)));
    for (int rank = 0; rank < world.size; rank++) {
        const intent *other = &state.heard[rank];
        if (!takes_part(rank))
            continue;
        bool same_op = strcmp(other->op, own->op) == 0; /* a send needs a recv */
        if (same_op != (own->peer == EVERYONE) || strcmp(other->what, own->what) != 0)
            return moth_fail(call, "the ranks disagree: rank %d calls %s(%s), and rank %d calls %s(%s)",
                             world.rank, own->op, own->what, rank, other->op, other->what);
        own->on_gpu &= other->on_gpu;
    }
    return MOTH_OK;
}

/* MPI_Finalize calls this first, whoever has called that. The others may have long work left, so the wait has
 * no limit. It lasts until each has ended too: if one fails while another is further on in MPI_Finalize,
 * mpirun can crash or hang. */
static int leave(MPI_Comm self, int key, void *value, void *data) {
    (void)self, (void)key, (void)value, (void)data;
    static intent farewell = {.peer = EVERYONE};
    memcpy(farewell.op, ENDED, sizeof ENDED);
    state.joined = false;
    if (state.is_watched)
        watch_stop();
    for (int rank = 0; state.broken && rank < world.size; rank++) {
        if (rank != world.rank)
            MPI_Send(&farewell, sizeof farewell, MPI_BYTE, rank, INTENT_TAG, world.comm);
    }
    if (state.broken)
        return MPI_SUCCESS;
    int code = post_all(&farewell);
    for (int done = 0; !code && done != MPI_UNDEFINED;) {
        code = wait_any(2 * world.size, state.requests, 0, 0, &done);
        if (!code && done != MPI_UNDEFINED && done % 2 == 0 && strcmp(state.heard[done / 2].op, ENDED) != 0)
            code = listen_to(done / 2, &state.requests[done]);
    }
    MPI_Free_mem(state.heard);
    return code ? code : MPI_Comm_free(&world.comm);
}

/* A process that exits without MPI_Finalize has mpirun end the job, which is what a failure is to do. */
static void finalize(int status, void *data) {
    (void)data;
    if (status == 0 && state.joined && !state.broken && getpid() == state.starter)
        MPI_Finalize();
}

static moth_status read_seconds(moth_context *context, const char *variable, double usual, double *seconds) {
    const char *text = getenv(variable);
    char *end = NULL;
    *seconds = text ? strtod(text, &end) : usual;
    if (text && (end == text || *end || !(*seconds >= 0)))
        return moth_context_fail(context, "%s must be a number of seconds, or 0 for no limit, got '%.40s'",
                                 variable, text);
    return MOTH_OK;
}

static moth_status start_mpi(moth_context *context) {
    Dl_info library;
    int provided;
    if (dladdr(MPI_COMM_WORLD, &library)) /* Open MPI's components seek its symbols among the global ones */
        dlopen(library.dli_fname, RTLD_NOLOAD | RTLD_LAZY | RTLD_GLOBAL);
    state.starter = getpid();
    if (on_exit(finalize, NULL) != 0 || !watch_start(state.start_timeout))
        return moth_context_fail(context, "MPI could not start: out of memory or threads");
    int code = MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided);
    watch_stop();
    return code ? moth_context_fail(context, "MPI could not start") : MOTH_OK;
}

/* Where the host has started MPI, this is the first wait for the other ranks. A later try goes on with the
 * same request, as it cannot be cancelled. */
static int copy_world(bool *late) {
    static MPI_Request copying = MPI_REQUEST_NULL;
    int done = 0;
    int code =
        copying == MPI_REQUEST_NULL ? MPI_Comm_idup(MPI_COMM_WORLD, &world.comm, &copying) : MPI_SUCCESS;
    code = code ? code : wait_any(1, &copying, MPI_Wtime(), state.start_timeout, &done);
    *late = done == -1;
    return code;
}

static int open_world(void) {
    int key, code = MPI_Comm_set_errhandler(world.comm, MPI_ERRORS_RETURN);
    code = code ? code : MPI_Comm_rank(world.comm, &world.rank);
    code = code ? code : MPI_Comm_size(world.comm, &world.size);
    size_t bytes = (size_t)world.size * (sizeof(intent) + sizeof(MPI_Request[2]));
    code = code ? code : MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, &state.heard);
    state.requests = code ? NULL : (MPI_Request *)(state.heard + world.size);
    code = code ? code : MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, leave, &key, NULL);
    return code ? code : MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
}

static moth_status watch(moth_context *context) {
    state.is_watched = state.is_watched || watch_transfers(state.timeout, world.rank);
    return state.is_watched ? MOTH_OK : moth_context_fail(context, "cannot join the MPI job: out of threads");
}

moth_status world_join(moth_context *context) {
    int started, ended;
    if (state.joined) /* Moth has been shut down, and started again */
        return watch(context);
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (ended)
        return moth_context_fail(context, "MPI has been finalized, and cannot start again");
    MOTH_TRY(read_seconds(context, TIMEOUT, DEFAULT_TIMEOUT, &state.timeout));
    MOTH_TRY(read_seconds(context, START_TIMEOUT, DEFAULT_START_TIMEOUT, &state.start_timeout));
    if (!started)
        MOTH_TRY(start_mpi(context));
    bool late;
    int code = copy_world(&late);
    if (late)
        return moth_context_fail(context, LATE_START, state.start_timeout);
    code = code ? code : open_world();
    state.joined = code == MPI_SUCCESS;
    if (!state.joined)
        return moth_context_fail(context, "cannot join the MPI job: error %d", code);
    return watch(context);
}
