/* This process's place in the MPI job, and the check that keeps the ranks in step.
 *
 * Note [Meetings]. MPI hangs, or mixes up elements, if ranks disagree about a call. So before an op moves
 * anything, each rank tells each other one that takes part what it is about to do, and a rank that ends says
 * so. These messages keep their order between two ranks, so each sees the other's very next step. */
#ifndef MOTH_MPI_WORLD_H
#define MOTH_MPI_WORLD_H

#include "moth.h"

#include <mpi.h>

typedef struct place {
    MPI_Comm comm; /* a copy of MPI_COMM_WORLD, so that no message is mistaken for the host's */
    int rank, size;
} place;

extern place world;

enum { EVERYONE = -1 };

/* What a rank is about to do. Every byte is set. */
typedef struct intent {
    char op[16];
    char what[96]; /* its arguments in words, which must be the same on all ranks */
    int peer;      /* or EVERYONE */
    int on_gpu;    /* it could leave the elements on its GPU */
} intent;

/* Starts MPI unless the host has, and then also ends it, as the process exits. */
moth_status world_join(moth_context *context);

/* Waits for the ranks that take part, and fails unless they agree. Then `own->on_gpu` is true only if that of
 * each is. */
moth_status world_meet(const moth_call *call, intent *own);

/* Passes on the status of what came after a meeting. A failure there leaves the other ranks in the middle of
 * the op, so all later ops fail. */
moth_status world_settle(moth_status status);

/* The seconds for which a rank waits, or 0 for no limit. */
double world_timeout(void);

/* Turns MPI's code into a status. */
moth_status world_check(const moth_call *call, int code);

#endif
