/* A thread that watches over the calls of MPI that wait for other ranks and cannot be cancelled. If one is
 * stuck, it prints why and ends the process, which has mpirun end the job.
 *
 * MPI_Init is one. mpirun ends the job for a rank that exits with status 0 only if another on the same host
 * has reached MPI_Init by then. So the watcher asks the launcher for ranks that have ended, and keeps a
 * deadline for those that the launcher cannot see.
 *
 * A transfer is another: once a link has failed, it spins for ever. The nonblocking collectives would be no
 * cure, as they cannot be cancelled either, and would keep the tensor's memory. */
#ifndef MOTH_MPI_WATCH_H
#define MOTH_MPI_WATCH_H

#include <stdbool.h>

#define TIMEOUT "MOTH_DISTRIBUTED_TIMEOUT"
#define START_TIMEOUT "MOTH_DISTRIBUTED_START_TIMEOUT"

/* The format of the error at the deadline, which takes the seconds. */
#define LATE_START                                                                                           \
    "some rank has not used moth.distributed within %g s, and may have ended; " START_TIMEOUT                \
    " sets the limit"

/* Each starts the thread, or gives false. watch_stop must then come before the next. 0 seconds means no
 * deadline. */
bool watch_start(double seconds);
bool watch_transfers(double seconds, int rank);
void watch_stop(void);

/* Notes that an op begins to move elements, or with NULL that it has finished. */
void watch_transfer(const char *op);
/* Starts its time again, and adds some, for a call of NCCL that aborts itself at the deadline. */
void watch_extend(void);

#endif
