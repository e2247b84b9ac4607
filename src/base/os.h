/* All that Moth asks of the operating system: see os_posix.c and os_windows.c. On Windows, paths are UTF-8.
 */
#ifndef MOTH_OS_H
#define MOTH_OS_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifdef _WIN32
#undef PATH_MAX /* which is only 260 */
#define PATH_MAX 2048

typedef uintptr_t os_thread;
typedef struct {
    void *state;
} os_mutex, os_condition;
// clang-format off
#define OS_MUTEX {0}
#define OS_CONDITION {0}
// clang-format on
#else
#include <pthread.h>

typedef pthread_t os_thread;
typedef pthread_mutex_t os_mutex;
typedef pthread_cond_t os_condition;
#define OS_MUTEX PTHREAD_MUTEX_INITIALIZER
#define OS_CONDITION PTHREAD_COND_INITIALIZER
#endif

/* ---- The machine ---- */

/* Seconds on a clock that never goes back. */
double os_clock(void);
/* Those that this thread may run on, within the quota that the process had at the first call; and all that
 * there are. */
int os_processors(void);
int os_all_processors(void);
/* On Linux, the processors' worth of time that the process's control groups allow, rounded up, or INT_MAX.
 * The system's files are sought under the folder `root`. */
int os_quota(const char *root);

/* Gives NULL, or memory for os_free. */
void *os_allocate(size_t bytes, size_t alignment);
void os_free(void *memory);
/* Has the C library give the pages that it holds free back to the system. */
void os_return_pages(void);
/* Whether the address space has room for so much. */
bool os_can_map(size_t bytes);

/* ---- Threads ---- */

/* The thread blocks all signals, which are the host's to handle. Gives false if it cannot start. */
bool os_thread_start(os_thread *thread, void *(*run)(void *));
void os_thread_join(os_thread thread);
void os_yield(void);

void os_lock(os_mutex *mutex);
void os_unlock(os_mutex *mutex);
void os_wait(os_condition *condition, os_mutex *mutex);
void os_wake_all(os_condition *condition);

/* Has the child of every later fork run this. Gives false if memory ran out. */
bool os_after_fork(void (*run)(void));

/* ---- Processes and folders ---- */

/* Runs a program with nothing to read or write, and waits for it. The list starts with its path, and ends
 * with NULL. Gives false if it cannot start. */
bool os_run(const char *const *arguments);
void os_sleep(double seconds);

/* Differs between processes, also of containers that share a folder. It lasts until the next call. */
const char *os_process_name(void);

/* Makes a folder and those above it, for this user alone, as far as it can. */
void os_make_folders(char *path);
/* Whether it is a folder of this user's that no other can write. */
bool os_is_private_folder(const char *path);
/* False only if there is no such file. */
bool os_exists(const char *path);
/* Sets the absolute path, with no symbolic links and with `/` between its parts. Gives NULL, or why it
 * cannot. */
const char *os_real_path(const char *path, char real[PATH_MAX]);

/* ---- Shared libraries ---- */

/* The os_library functions give NULL on failure, and os_library_error tells why. Callers name a library
 * as Linux does: libNAME.so.1 stands for NAME.dll on Windows, and for libNAME.1.dylib on macOS. */
void *os_library_open(const char *path);
/* For a library that would start a thread for each processor as it loads: it sees only one. */
void *os_library_open_alone(const char *path);
/* Starts the OpenMP runtime, which counts processors only once. It sees those of the process's first thread,
 * and is not left to bind this one. */
void *os_openmp_open(void);
/* For one that calls Moth. A name without a slash is sought beside the file that holds Moth first. */
void *os_library_open_plugin(const char *path);
void *os_library_symbol(void *library, const char *name);
/* Whether a library that is opened now would find this symbol in the process. */
bool os_is_exported(const char *name);

const char *os_library_error(void);
void os_library_close(void *library);

/* ---- Files ---- */

/* A file is read or mapped, or written as a draft that replaces another atomically. A function that can fail
 * returns NULL, or the reason why it did. */
typedef struct mapping mapping;

#define IS_FOLDER "it is a folder"
#define NOT_REGULAR "it is a pipe or a device, not a regular file"
#define CUT_OFF "it was cut off while it was being read"
#define NO_FOLDER "its folder does not exist"

typedef struct file {
    int descriptor;
    int64_t size;     /* when it was opened */
    mapping *mapping; /* made on first need */
    char draft[PATH_MAX], target[PATH_MAX];
} file;

/* Opens a regular file for reading. file_close must follow, also after a failure. */
const char *file_open(file *self, const char *path);
const char *file_read(const file *self, int64_t offset, void *into, int64_t count);

/* Another reader of the same file, for a library to use and close. */
const char *file_stream(const file *self, FILE **stream);

/* Gives the file's first byte in a private mapping, whose pages are copied when they are written, or NULL if
 * the system refuses one. `owner` keeps it, beyond file_close, until it is given to mapping_release. */
char *file_map(file *self, void **owner);
void mapping_release(void *owner);

/* Starts a draft beside the file that `path` leads to. file_close must follow, also after a failure. */
const char *file_create(file *self, const char *path);
const char *file_write(const file *self, const void *bytes, int64_t count);

/* Ends the writing, so that a library may replace the draft. */
const char *file_finish(file *self);

/* Puts the draft on disk, and then in the place of its target. It goes by the draft's name. */
const char *file_commit(file *self);

/* Removes a draft that was not committed. It may be called again. */
void file_close(file *self);

/* Whether any thread has a draft that is neither committed nor removed. A signal handler may ask. */
bool file_has_drafts(void);

#endif
