/* A thread that watches over MPI_Init.
 *
 * MPI_Init waits for all ranks and cannot be cancelled. mpirun ends the job for a rank that exits with status
 * 0 only if another on the same host has reached MPI_Init by then. So the watcher asks the launcher for ranks
 * that have ended, and keeps a deadline for those that the launcher cannot see. In either case it prints why
 * and ends the process, which has mpirun end the job. */
#ifndef MOTH_MPI_WATCH_H
#define MOTH_MPI_WATCH_H

#include <stdbool.h>

#define START_TIMEOUT "MOTH_DISTRIBUTED_START_TIMEOUT"

/* The format of the error at the deadline, which takes the seconds. */
#define LATE_START                                                                                           \
    "some rank has not used moth.distributed within %g s, and may have ended; " START_TIMEOUT                \
    " sets the limit"

/* 0 seconds means no deadline. Gives false if the thread cannot start, and otherwise watch_stop must follow.
 */
bool watch_start(double seconds);
void watch_stop(void);

#endif
