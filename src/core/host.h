/* Start-up, shutdown, and the configuration from the host: the program that embeds Moth. */
#ifndef MOTH_HOST_H
#define MOTH_HOST_H

#include "moth.h"

/* All zero unless moth_init has been called. */
const moth_config *host_config(void);

/* Counts a new context, and starts the library if that is still to do. host_leave must follow, also if it
 * gives false, which it does if memory ran out. */
bool host_enter(moth_context *context);
void host_leave(void);

/* Has moth_shutdown call this, for the generated loops. */
void host_clear_at_shutdown(void (*clear)(void));

/* For a function that takes no context: logs why it failed, keeps that for moth_error(NULL), and returns
 * `status`. */
moth_status host_fail(moth_status status, const char *format, ...) MOTH_PRINTF(2, 3);
const char *host_error(void);

#endif
