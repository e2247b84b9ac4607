/* os.h on Linux, with glibc or musl, and on macOS. */
#include "os.h"

#ifndef _WIN32

#include "moth.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifdef __linux__
#include <link.h>
#include <malloc.h>
#else
#include <crt_externs.h>
#define environ (*_NSGetEnviron())
#endif

/* ---- The machine ---- */

double os_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

#ifdef __linux__
/* Reads a short file into `text`, which is empty if there is none. */
static char *read_text(const char *folder, const char *name, char text[PATH_MAX]) {
    bool fits = snprintf(text, PATH_MAX, "%s/%s", folder, name) < PATH_MAX;
    int descriptor = fits ? open(text, O_RDONLY | O_CLOEXEC) : -1;
    ssize_t length = descriptor < 0 ? 0 : read(descriptor, text, PATH_MAX - 1);
    if (descriptor >= 0)
        close(descriptor);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

/* Gives the lesser of `least` and the quota of one group. Version 2 has "QUOTA PERIOD" in one file, and
 * version 1 has two files. Without a limit, the quota is "max" or -1. */
static int apply_quota(const char *folder, bool is_version_2, int least) {
    char text[PATH_MAX], *rest;
    long quota = strtol(read_text(folder, is_version_2 ? "cpu.max" : "cpu.cfs_quota_us", text), &rest, 10);
    if (quota <= 0)
        return least;
    long period = strtol(is_version_2 ? rest : read_text(folder, "cpu.cfs_period_us", text), NULL, 10);
    return period > 0 && (quota - 1) / period < least ? (int)((quota - 1) / period) + 1 : least;
}

/* Each line is "ID:CONTROLLERS:PATH". A group's ancestors limit it too. A container may have its own group
 * mounted as the top one, which the walk also reaches. */
int os_quota(const char *root) {
    char groups[PATH_MAX], folder[PATH_MAX];
    int least = INT_MAX;
    for (char *rest = read_text(root, "proc/self/cgroup", groups); rest;) {
        char *path = strsep(&rest, "\n");
        strsep(&path, ":");
        char *controllers = strsep(&path, ":");
        if (!path)
            continue;
        bool is_version_2 = !controllers[0], has_cpu = is_version_2;
        while (controllers)
            has_cpu |= strcmp(strsep(&controllers, ","), "cpu") == 0;
        for (char *end = strchr(path, '\0'); has_cpu && end; end = strrchr(path, '/')) {
            *end = '\0';
            snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s%s", root, is_version_2 ? "" : "/cpu", path);
            least = apply_quota(folder, is_version_2, least);
        }
    }
    return least;
}

int os_processors(void) {
    static atomic_int quota;
    if (!quota)
        quota = os_quota("");
    cpu_set_t allowed;
    int count =
        sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : os_all_processors();
    return count < quota ? count : quota;
}
#else
int os_processors(void) {
    return os_all_processors();
}
#endif

int os_all_processors(void) {
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 0 ? (int)online : 1;
}

/* Faulting in small pages costs more than most kernels do, so a large block asks for huge ones. */
void *os_allocate(size_t bytes, size_t alignment) {
    enum { HUGE_PAGE = 2 << 20 };
    bool huge = bytes >= 2 * (size_t)HUGE_PAGE;
    void *memory;
    if (posix_memalign(&memory, huge ? HUGE_PAGE : alignment, bytes) != 0)
        return NULL;
#ifdef MADV_HUGEPAGE
    if (huge)
        madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memory;
}

void os_free(void *memory) {
    free(memory);
}

void os_return_pages(void) {
#ifdef __GLIBC__ /* the others do so by themselves */
    malloc_trim(0);
#endif
}

bool os_can_map(size_t bytes) {
    void *probe =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return probe != MAP_FAILED && munmap(probe, bytes) == 0;
}

/* ---- Threads ---- */

bool os_thread_start(os_thread *thread, void *(*run)(void *)) {
    sigset_t all, saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    bool started = pthread_create(thread, NULL, run, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    return started;
}

void os_thread_join(os_thread thread) {
    pthread_join(thread, NULL);
}

void os_yield(void) {
    sched_yield();
}

void os_lock(os_mutex *mutex) {
    pthread_mutex_lock(mutex);
}

void os_unlock(os_mutex *mutex) {
    pthread_mutex_unlock(mutex);
}

void os_wait(os_condition *condition, os_mutex *mutex) {
    pthread_cond_wait(condition, mutex);
}

void os_wake_all(os_condition *condition) {
    pthread_cond_broadcast(condition);
}

bool os_after_fork(void (*run)(void)) {
    return pthread_atfork(NULL, NULL, run) == 0;
}

/* ---- Processes and folders ---- */

bool os_run(const char *const *arguments) {
    posix_spawn_file_actions_t actions;
    pid_t child;
    if (posix_spawn_file_actions_init(&actions) != 0)
        return false;
    bool starts = true;
    for (int descriptor = 0; descriptor <= STDERR_FILENO; descriptor++)
        starts &= posix_spawn_file_actions_addopen(&actions, descriptor, "/dev/null", O_RDWR, 0) == 0;
    starts =
        starts && posix_spawn(&child, *arguments, &actions, NULL, (char *const *)arguments, environ) == 0;
    posix_spawn_file_actions_destroy(&actions);
    while (starts && waitpid(child, NULL, 0) < 0 && errno == EINTR) {
    }
    return starts;
}

void os_sleep(double seconds) {
    usleep((useconds_t)(seconds * 1e6));
}

const char *os_process_name(void) {
    static char name[40];
    static pid_t named;
    if (named != getpid())
        snprintf(name, sizeof name, "%d-%.0f", (int)(named = getpid()), os_clock() * 1e9);
    return name;
}

void os_make_folders(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, S_IRWXU);
    }
    mkdir(path, S_IRWXU);
}

bool os_is_private_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
           !(status.st_mode & (S_IWGRP | S_IWOTH));
}

bool os_exists(const char *path) {
    return access(path, F_OK) == 0 || errno != ENOENT;
}

const char *os_real_path(const char *path, char real[PATH_MAX]) {
    return realpath(path, real) ? NULL : strerror(errno);
}

/* ---- Shared libraries ---- */

#ifdef __linux__
static void *open_library(const char *path, int mode) {
    return dlopen(path, mode);
}

/* Moves this thread to other processors. Gives false if it cannot, and otherwise sets where it was. */
static bool move_thread(const cpu_set_t *to, cpu_set_t *from) {
    return sched_getaffinity(0, sizeof *from, from) == 0 && sched_setaffinity(0, sizeof *to, to) == 0;
}

void *os_library_open_alone(const char *path) {
    cpu_set_t own, one;
    int here = sched_getcpu();
    CPU_ZERO(&one);
    CPU_SET(here > 0 ? here : 0, &one);
    bool moved = move_thread(&one, &own);
    void *library = os_library_open(path);
    if (moved)
        sched_setaffinity(0, sizeof own, &own);
    return library;
}

void *os_openmp_open(void) {
    cpu_set_t own, first;
    bool moved = sched_getaffinity(getpid(), sizeof first, &first) == 0 && move_thread(&first, &own);
    void *runtime = os_library_open("libgomp.so.1");
    int (*count_threads)(void); /* LLVM's runtime, which may go by this name, starts at its first call */
    if (runtime && (*(void **)&count_threads = dlsym(runtime, "omp_get_max_threads")))
        count_threads();
    if (moved)
        sched_setaffinity(0, sizeof own, &own);
    return runtime;
}

/* The first object is the program, and its headers lie in its image. */
static int find_program(struct dl_phdr_info *first, size_t size, void *program) {
    (void)size;
    dladdr(first->dlpi_phdr, program);
    return 1;
}

/* The shared library that holds Moth, or "" if the program itself does. */
static const char *own_file(void) {
    static const char landmark;
    Dl_info own, program = {0};
    dl_iterate_phdr(find_program, &program);
    return dladdr(&landmark, &own) && own.dli_fbase != program.dli_fbase ? own.dli_fname : "";
}
#else
/* A name with a version, libNAME.so.VERSION, becomes libNAME.VERSION.dylib. Plugins are named .so here too.
 */
static void *open_library(const char *path, int mode) {
    char dylib[PATH_MAX];
    const char *end = strstr(path, ".so.");
    bool is_renamed =
        end && snprintf(dylib, sizeof dylib, "%.*s%s.dylib", (int)(end - path), path, end + 3) < PATH_MAX;
    return dlopen(is_renamed ? dylib : path, mode);
}

void *os_library_open_alone(const char *path) {
    return os_library_open(path);
}

void *os_openmp_open(void) {
    return NULL;
}

/* The file that holds Moth, be it the program. */
static const char *own_file(void) {
    static const char landmark = 1;
    Dl_info own;
    return dladdr(&landmark, &own) ? own.dli_fname : "";
}
#endif

void *os_library_open(const char *path) {
    return open_library(path, RTLD_LAZY | RTLD_LOCAL);
}

/* Gives false if there is no such file beside Moth's. */
static bool find_beside(const char *name, char path[PATH_MAX]) {
    if (!realpath(own_file()[0] ? own_file() : "/proc/self/exe", path))
        return false;
    size_t folder = (size_t)(strrchr(path, '/') + 1 - path);
    return (size_t)snprintf(path + folder, PATH_MAX - folder, "%s", name) < PATH_MAX - folder &&
           access(path, F_OK) == 0;
}

void *os_library_open_plugin(const char *path) {
    char beside[PATH_MAX];
    if (!strchr(path, '/') && find_beside(path, beside))
        path = beside;
    if (own_file()[0]) /* Lua opens a module privately, where the library would not find Moth's functions */
        dlopen(own_file(), RTLD_NOLOAD | RTLD_LAZY | RTLD_GLOBAL);
    return open_library(path, RTLD_NOW | RTLD_LOCAL);
}

void *os_library_symbol(void *library, const char *name) {
    return dlsym(library, name);
}

bool os_is_exported(const char *name) {
    return dlsym(RTLD_DEFAULT, name);
}

const char *os_library_error(void) {
    return dlerror();
}

void os_library_close(void *library) {
    dlclose(library);
}

/* ---- Files ---- */

struct mapping {
    atomic_int references;
    void *start;
    size_t size;
};

static const char *check_regular(const struct stat *status) {
    if (S_ISREG(status->st_mode))
        return NULL;
    return S_ISDIR(status->st_mode) ? IS_FOLDER : NOT_REGULAR;
}

const char *file_open(file *self, const char *path) {
    /* without O_NONBLOCK, a pipe would wait for a writer */
    *self = (file){.descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)};
    struct stat status;
    if (self->descriptor < 0 || fstat(self->descriptor, &status) != 0)
        return strerror(errno);
    self->size = status.st_size;
    return check_regular(&status);
}

const char *file_read(const file *self, int64_t offset, void *into, int64_t count) {
    for (int64_t done = 0; done < count;) {
        ssize_t got = pread(self->descriptor, (char *)into + done, (size_t)(count - done), offset + done);
        if (got == 0)
            return CUT_OFF;
        if (got < 0 && errno != EINTR)
            return strerror(errno);
        done += got > 0 ? got : 0;
    }
    return NULL;
}

const char *file_stream(const file *self, FILE **stream) {
    int copy = fcntl(self->descriptor, F_DUPFD_CLOEXEC, 0);
    if (copy >= 0 && (*stream = fdopen(copy, "rb")))
        return NULL;
    const char *error = strerror(errno);
    if (copy >= 0)
        close(copy);
    return error;
}

static mapping *map_whole(const file *self) {
    size_t size = (size_t)self->size;
    /* with no reserve, the file may be larger than memory */
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, self->descriptor, 0);
    if (start == MAP_FAILED)
        return NULL;
    mapping *made = moth_malloc(sizeof *made);
    if (made)
        *made = (mapping){.references = 1, .start = start, .size = size};
    else
        munmap(start, size);
    return made;
}

char *file_map(file *self, void **owner) {
    if (!self->mapping)
        self->mapping = map_whole(self);
    if (!self->mapping)
        return NULL;
    atomic_fetch_add(&self->mapping->references, 1);
    *owner = self->mapping;
    return self->mapping->start;
}

void mapping_release(void *owner) {
    mapping *self = owner;
    if (self && atomic_fetch_sub(&self->references, 1) == 1) {
        munmap(self->start, self->size);
        moth_free(self);
    }
}

/* The length of a path up to and with its last slash. */
static int folder_length(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash - path) + 1 : 0;
}

/* Unlike realpath, this also follows a link to a file that does not exist yet. */
static const char *follow_links(const char *path, char target[PATH_MAX]) {
    enum { MOST_LINKS = 40 };
    if (snprintf(target, PATH_MAX, "%s", path) >= PATH_MAX)
        return strerror(ENAMETOOLONG);
    for (int links = 0; links < MOST_LINKS; links++) {
        char next[PATH_MAX];
        ssize_t length = readlink(target, next, sizeof next);
        if (length <= 0)
            return errno == EINVAL || errno == ENOENT ? NULL : strerror(errno);
        int kept = next[0] == '/' ? 0 : folder_length(target);
        if (snprintf(target + kept, PATH_MAX - kept, "%.*s", (int)length, next) >= PATH_MAX - kept)
            return strerror(ENAMETOOLONG);
    }
    return strerror(ELOOP);
}

static atomic_int open_drafts;

bool file_has_drafts(void) {
    return open_drafts > 0;
}

static const char *open_draft(file *self, mode_t mode) {
    static atomic_uint drafts;
    char name[PATH_MAX];
    do {
        if (snprintf(name, sizeof name, "%.*smoth-%d-%u.tmp", folder_length(self->target), self->target,
                     (int)getpid(), atomic_fetch_add(&drafts, 1)) >= PATH_MAX)
            return strerror(ENAMETOOLONG);
        self->descriptor = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    } while (self->descriptor < 0 && errno == EEXIST);
    if (self->descriptor < 0)
        return errno == ENOENT ? NO_FOLDER : strerror(errno);
    memcpy(self->draft, name, strlen(name) + 1);
    open_drafts++;
    return NULL;
}

const char *file_create(file *self, const char *path) {
    *self = (file){.descriptor = -1};
    struct stat old;
    const char *error = follow_links(path, self->target);
    bool replaces = !error && stat(self->target, &old) == 0;
    if (replaces)
        error = check_regular(&old);
    /* rename alone would replace a file that is protected from writing */
    if (replaces && !error && faccessat(AT_FDCWD, self->target, W_OK, AT_EACCESS) != 0)
        error = strerror(errno);
    /* the file to be replaced may be private */
    return error ? error : open_draft(self, replaces ? 0600 : 0666);
}

const char *file_write(const file *self, const void *bytes, int64_t count) {
    for (int64_t done = 0; done < count;) {
        ssize_t put = write(self->descriptor, (const char *)bytes + done, (size_t)(count - done));
        if (put < 0 && errno != EINTR)
            return strerror(errno);
        done += put > 0 ? put : 0;
    }
    return NULL;
}

/* As far as the process's rights and the file system allow. A group's rights do not pass to another group. */
static void inherit_rights(const file *self) {
    struct stat old;
    if (stat(self->target, &old) != 0)
        return;
    bool same_group = fchown(self->descriptor, old.st_uid, old.st_gid) == 0 ||
                      fchown(self->descriptor, (uid_t)-1, old.st_gid) == 0;
    fchmod(self->descriptor, old.st_mode & (same_group ? 0777 : 0707));
}

/* The save has succeeded by now, and some file systems cannot do this, so a failure is not reported. */
static void flush_folder(const char *path) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%.*s.", folder_length(path), path);
    int descriptor = open(folder, O_RDONLY | O_CLOEXEC);
    if (descriptor >= 0) {
        fsync(descriptor);
        close(descriptor);
    }
}

const char *file_finish(file *self) {
    int written = self->descriptor;
    self->descriptor = -1;
    return written < 0 || close(written) == 0 ? NULL : strerror(errno);
}

const char *file_commit(file *self) {
    const char *error = file_finish(self);
    if (error)
        return error;
    self->descriptor = open(self->draft, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    if (self->descriptor < 0)
        return strerror(errno);
    inherit_rights(self);
    if (fsync(self->descriptor) != 0 || rename(self->draft, self->target) != 0)
        return strerror(errno);
    self->draft[0] = '\0';
    open_drafts--;
    flush_folder(self->target);
    return NULL;
}

void file_close(file *self) {
    if (self->descriptor >= 0)
        close(self->descriptor);
    if (self->draft[0]) {
        unlink(self->draft);
        open_drafts--;
    }
    mapping_release(self->mapping);
    *self = (file){.descriptor = -1};
}

#endif
