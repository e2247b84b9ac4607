/* What the core asks of the operating system, apart from POSIX threads. */
#ifndef MOTH_OS_H
#define MOTH_OS_H

#include <stddef.h>

/* Seconds on a clock that never goes back. */
double os_clock(void);
int os_processors(void);

/* Memory aligned for any vector load, or NULL. It is returned with free(). */
void *os_allocate(size_t bytes);

#endif
