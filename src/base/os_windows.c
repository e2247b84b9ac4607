/* os.h on Windows 10 and later. */
#include "os.h"

#ifdef _WIN32

#include <errno.h>
#include <fcntl.h>
#include <io.h>
#include <malloc.h>
#include <process.h>
#include <stdatomic.h>
#include <string.h>
#include <wchar.h>

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <aclapi.h>

_Static_assert(sizeof(os_mutex) == sizeof(SRWLOCK) && sizeof(os_condition) == sizeof(CONDITION_VARIABLE),
               "os.h declares these without windows.h");

/* ---- The machine ---- */

double os_clock(void) {
    LARGE_INTEGER now, frequency;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&frequency);
    return (double)now.QuadPart / (double)frequency.QuadPart;
}

/* The mask is 0 in a process that spans several processor groups. */
int os_processors(void) {
    DWORD_PTR allowed, all;
    bool has_mask = GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed;
    return has_mask ? __builtin_popcountll(allowed) : os_all_processors();
}

int os_all_processors(void) {
    DWORD count = GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    return count ? (int)count : 1;
}

void *os_allocate(size_t bytes, size_t alignment) {
    return _aligned_malloc(bytes, alignment);
}

void os_free(void *memory) {
    _aligned_free(memory);
}

/* The heap does so by itself. */
void os_return_pages(void) {
}

bool os_can_map(size_t bytes) {
    void *probe = VirtualAlloc(NULL, bytes, MEM_RESERVE, PAGE_NOACCESS);
    return probe && VirtualFree(probe, 0, MEM_RELEASE);
}

/* ---- Threads ---- */

static unsigned __stdcall run_thread(void *run) {
    ((void *(*)(void *))run)(NULL);
    return 0;
}

bool os_thread_start(os_thread *thread, void *(*run)(void *)) {
    *thread = _beginthreadex(NULL, 0, run_thread, (void *)run, 0, NULL);
    return *thread;
}

void os_thread_join(os_thread thread) {
    WaitForSingleObject((HANDLE)thread, INFINITE);
    CloseHandle((HANDLE)thread);
}

void os_yield(void) {
    SwitchToThread();
}

void os_lock(os_mutex *mutex) {
    AcquireSRWLockExclusive((SRWLOCK *)mutex);
}

void os_unlock(os_mutex *mutex) {
    ReleaseSRWLockExclusive((SRWLOCK *)mutex);
}

void os_wait(os_condition *condition, os_mutex *mutex) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex, INFINITE, 0);
}

void os_wake_all(os_condition *condition) {
    WakeAllConditionVariable((CONDITION_VARIABLE *)condition);
}

bool os_after_fork(void (*run)(void)) {
    (void)run;
    return true;
}

/* ---- Paths and errors ---- */

static const wchar_t LONG_PATH[] = L"\\\\?\\", LONG_SHARE[] = L"\\\\?\\UNC\\";

static bool starts_with(const wchar_t *text, const wchar_t *start) {
    return wcsncmp(text, start, wcslen(start)) == 0;
}

static bool fail_with(DWORD code) {
    SetLastError(code);
    return false;
}

/* Functions here that give false leave the reason to last_error. */
static bool widen(const char *text, wchar_t wide[PATH_MAX]) {
    return MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, -1, wide, PATH_MAX);
}

static bool narrow(const wchar_t *wide, char *text, int room) {
    return WideCharToMultiByte(CP_UTF8, WC_ERR_INVALID_CHARS, wide, -1, text, room, NULL, NULL);
}

/* The absolute path, with the prefix that lifts the limit of MAX_PATH if it or a draft's needs that. */
static bool full_path(const char *path, wchar_t full[PATH_MAX]) {
    enum { PREFIX_ROOM = 8, DRAFT_ROOM = 40 };
    wchar_t given[PATH_MAX];
    if (!path[0])
        return fail_with(ERROR_FILE_NOT_FOUND);
    DWORD length = widen(path, given) ? GetFullPathNameW(given, PATH_MAX - PREFIX_ROOM, full, NULL) : 0;
    if (length >= PATH_MAX - PREFIX_ROOM)
        return fail_with(ERROR_FILENAME_EXCED_RANGE);
    if (length + DRAFT_ROOM >= MAX_PATH && !starts_with(full, LONG_PATH)) {
        size_t dropped = starts_with(full, L"\\\\") ? 2 : 0;
        const wchar_t *prefix = dropped ? LONG_SHARE : LONG_PATH;
        wmemmove(full + wcslen(prefix), full + dropped, length + 1 - dropped);
        wmemcpy(full, prefix, wcslen(prefix));
    }
    return length > 0;
}

/* Common errors have the words that they have on other systems. The text lasts until this thread's next. */
static const char *last_error(void) {
    static _Thread_local char text[512];
    wchar_t wide[sizeof text / 3];
    DWORD code = GetLastError();
    switch (code) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
        return "No such file or directory";
    case ERROR_ACCESS_DENIED:
        return "Permission denied";
    case ERROR_DISK_FULL:
        return "No space left on device";
    case ERROR_FILENAME_EXCED_RANGE:
    case ERROR_INSUFFICIENT_BUFFER:
        return "File name too long";
    case ERROR_NO_UNICODE_TRANSLATION:
        return "its path is not UTF-8";
    case ERROR_MOD_NOT_FOUND:
        return "it, or a DLL that it needs, was not found";
    case ERROR_PROC_NOT_FOUND:
        return "it lacks a function, or calls one that this version of Moth lacks; rebuild it";
    default:
        break;
    }
    DWORD flags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
    DWORD length = FormatMessageW(flags, NULL, code, 0, wide, ARRAYSIZE(wide), NULL);
    while (length > 0 && wcschr(L" .", wide[length - 1]))
        wide[--length] = L'\0';
    if (!length || !narrow(wide, text, sizeof text))
        snprintf(text, sizeof text, "Windows error %lu", code);
    return text;
}

static bool was_absent(void) {
    return GetLastError() == ERROR_FILE_NOT_FOUND || GetLastError() == ERROR_PATH_NOT_FOUND;
}

enum { SHARE_ALL = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE };

/* Opens a file or a folder. A handle has 32 bits, and -1 is the invalid one. */
static int open_existing(const char *path, DWORD rights) {
    wchar_t full[PATH_MAX];
    if (!full_path(path, full))
        return -1;
    return HandleToLong(
        CreateFileW(full, rights, SHARE_ALL, NULL, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, NULL));
}

/* The path of an open file, with no links, and with the prefix of a long one. */
static bool final_path(int descriptor, char path[PATH_MAX]) {
    wchar_t wide[PATH_MAX];
    DWORD length = GetFinalPathNameByHandleW(LongToHandle(descriptor), wide, PATH_MAX, 0);
    return length >= PATH_MAX ? fail_with(ERROR_FILENAME_EXCED_RANGE)
                              : length && narrow(wide, path, PATH_MAX);
}

/* ---- Processes and folders ---- */

/* No folder counts as private, so no loop is compiled or loaded at run time: that takes a POSIX shell. */
bool os_is_private_folder(const char *path) {
    (void)path;
    return false;
}

bool os_run(const char *const *arguments) {
    (void)arguments;
    return false;
}

void os_make_folders(char *path) { // NOLINT(readability-non-const-parameter)
    (void)path;
}

const char *os_process_name(void) {
    return "";
}

void os_sleep(double seconds) {
    Sleep((DWORD)(seconds * 1e3));
}

bool os_exists(const char *path) {
    wchar_t full[PATH_MAX];
    return (full_path(path, full) && GetFileAttributesW(full) != INVALID_FILE_ATTRIBUTES) || !was_absent();
}

const char *os_real_path(const char *path, char real[PATH_MAX]) {
    int descriptor = open_existing(path, 0);
    if (descriptor == -1)
        return last_error();
    const char *error = final_path(descriptor, real) ? NULL : last_error();
    CloseHandle(LongToHandle(descriptor));
    for (char *slash = real; !error && (slash = strchr(slash, '\\'));)
        *slash = '/';
    return error;
}

/* ---- Shared libraries ---- */

static _Thread_local char library_error[1024];

static void *fail_to_find(const char *name) {
    const char *why = last_error();
    snprintf(library_error, sizeof library_error, "%.400s: %s", name, why);
    return NULL;
}

static HMODULE own_module;

/* Lua unloads a module as its state closes, but Moth's threads would outlive that. */
__attribute__((constructor)) static void pin_own_module(void) {
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                       (const wchar_t *)&own_module, &own_module);
}

static size_t folder_length(const char *path) {
    size_t length = strlen(path);
    while (length > 0 && !strchr("/\\:", path[length - 1]))
        length--;
    return length;
}

/* Turns libNAME.so or libNAME.so.VERSION into NAME.dll. */
static bool name_dll(const char *path, char dll[PATH_MAX]) {
    int folder = (int)folder_length(path);
    const char *name = path + folder, *end = strncmp(name, "lib", 3) == 0 ? strstr(name, ".so") : NULL;
    int length = end && !end[3 + strspn(end + 3, ".0123456789")]
                     ? snprintf(dll, PATH_MAX, "%.*s%.*s.dll", folder, path, (int)(end - name) - 3, name + 3)
                     : snprintf(dll, PATH_MAX, "%s", path);
    return length < PATH_MAX || fail_with(ERROR_FILENAME_EXCED_RANGE);
}

static bool find_beside(const char *name, wchar_t path[PATH_MAX]) {
    wchar_t wide[PATH_MAX];
    DWORD length = GetModuleFileNameW(own_module, path, PATH_MAX);
    if (!length || !widen(name, wide) || length + wcslen(wide) >= PATH_MAX)
        return false;
    wmemcpy(wcsrchr(path, L'\\') + 1, wide, wcslen(wide) + 1);
    return GetFileAttributesW(path) != INVALID_FILE_ATTRIBUTES;
}

/* Neither the working folder nor PATH is searched. What a library needs may lie beside it. */
void *os_library_open(const char *path) {
    char dll[PATH_MAX];
    wchar_t wide[PATH_MAX];
    if (!name_dll(path, dll))
        return fail_to_find(path);
    bool is_placed = folder_length(dll) ? full_path(dll, wide) : find_beside(dll, wide);
    if (!is_placed && (folder_length(dll) || !widen(dll, wide)))
        return fail_to_find(dll);
    DWORD search = LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | (is_placed ? LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR : 0),
          mode;
    SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode); /* or a damaged file would open a dialog */
    void *library = LoadLibraryExW(wide, NULL, search);
    if (!library)
        fail_to_find(dll);
    SetThreadErrorMode(mode, NULL);
    return library;
}

/* OpenBLAS ignores the affinity here, but reads this variable as it loads. */
void *os_library_open_alone(const char *path) {
    static const char THREADS[] = "OPENBLAS_NUM_THREADS";
    char former[MAX_PATH];
    DWORD length = GetEnvironmentVariableA(THREADS, former, sizeof former);
    SetEnvironmentVariableA(THREADS, "1");
    void *library = os_library_open(path);
    SetEnvironmentVariableA(THREADS, length && length < sizeof former ? former : NULL);
    return library;
}

void *os_openmp_open(void) {
    return NULL;
}

void *os_library_open_plugin(const char *path) {
    return os_library_open(path);
}

void *os_library_symbol(void *library, const char *name) {
    void *symbol = (void *)GetProcAddress(library, name);
    return symbol ? symbol : fail_to_find(name);
}

bool os_is_exported(const char *name) {
    return GetProcAddress(own_module, name);
}

const char *os_library_error(void) {
    return library_error;
}

void os_library_close(void *library) {
    FreeLibrary(library);
}

/* ---- Files ---- */

/* The most that one call reads or writes. */
static DWORD part_of(int64_t count) {
    return count < 1 << 24 ? (DWORD)count : 1 << 24;
}

static const char *check_regular(file *self) {
    HANDLE handle = LongToHandle(self->descriptor);
    BY_HANDLE_FILE_INFORMATION status;
    if (GetFileType(handle) != FILE_TYPE_DISK)
        return NOT_REGULAR;
    if (!GetFileInformationByHandle(handle, &status))
        return last_error();
    self->size = (int64_t)status.nFileSizeHigh << 32 | status.nFileSizeLow;
    return status.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY ? IS_FOLDER : NULL;
}

const char *file_open(file *self, const char *path) {
    *self = (file){.descriptor = open_existing(path, GENERIC_READ)};
    return self->descriptor == -1 ? last_error() : check_regular(self);
}

const char *file_read(const file *self, int64_t offset, void *into, int64_t count) {
    DWORD got;
    for (int64_t done = 0; done < count; done += got) {
        OVERLAPPED at = {.Offset = (DWORD)(offset + done), .OffsetHigh = (DWORD)((offset + done) >> 32)};
        bool is_read =
            ReadFile(LongToHandle(self->descriptor), (char *)into + done, part_of(count - done), &got, &at);
        if (!is_read && GetLastError() != ERROR_HANDLE_EOF)
            return last_error();
        if (!is_read || got == 0)
            return CUT_OFF;
    }
    return NULL;
}

/* A duplicate of the handle would share its position, which file_read moves. */
const char *file_stream(const file *self, FILE **stream) {
    HANDLE again = ReOpenFile(LongToHandle(self->descriptor), GENERIC_READ, SHARE_ALL, 0);
    if (again == INVALID_HANDLE_VALUE)
        return last_error();
    int copy = _open_osfhandle((intptr_t)again, _O_RDONLY | _O_NOINHERIT);
    if (copy >= 0 && (*stream = _fdopen(copy, "rb")))
        return NULL;
    (void)(copy < 0 ? CloseHandle(again) : _close(copy));
    return strerror(EMFILE);
}

/* Windows does not replace a file while it is mapped, so a program could not save to where it loaded from. */
char *file_map(file *self, void **owner) {
    (void)self, (void)owner;
    return NULL;
}

void mapping_release(void *owner) {
    (void)owner;
}

static atomic_int open_drafts;

bool file_has_drafts(void) {
    return open_drafts > 0;
}

static const char *open_draft(file *self, PSECURITY_DESCRIPTOR rights) {
    static atomic_uint drafts;
    SECURITY_ATTRIBUTES security = {sizeof security, rights};
    char name[PATH_MAX];
    wchar_t full[PATH_MAX];
    do {
        if (snprintf(name, sizeof name, "%.*smoth-%lu-%u.tmp", (int)folder_length(self->target), self->target,
                     GetCurrentProcessId(), atomic_fetch_add(&drafts, 1)) >= PATH_MAX)
            SetLastError(ERROR_FILENAME_EXCED_RANGE);
        else if (full_path(name, full))
            self->descriptor =
                HandleToLong(CreateFileW(full, GENERIC_WRITE, SHARE_ALL, &security, CREATE_NEW, 0, NULL));
    } while (self->descriptor == -1 && GetLastError() == ERROR_FILE_EXISTS);
    if (self->descriptor == -1)
        return was_absent() ? NO_FOLDER : last_error();
    memcpy(self->draft, name, strlen(name) + 1);
    open_drafts++;
    return NULL;
}

static bool name_target(file *self, const char *path) {
    wchar_t full[PATH_MAX];
    return full_path(path, full) && narrow(full, self->target, PATH_MAX);
}

/* A file that is replaced must be one that may be written, and hands on its access control list. Some file
 * systems have neither such lists nor final paths. */
const char *file_create(file *self, const char *path) {
    *self = (file){.descriptor = -1};
    if (!name_target(self, path))
        return last_error();
    self->descriptor = open_existing(path, FILE_WRITE_DATA | FILE_READ_ATTRIBUTES | READ_CONTROL);
    if (self->descriptor == -1)
        return was_absent() ? open_draft(self, NULL) : last_error();
    PSECURITY_DESCRIPTOR rights = NULL;
    const char *error = check_regular(self);
    if (!error && !final_path(self->descriptor, self->target))
        name_target(self, path);
    GetSecurityInfo(LongToHandle(self->descriptor), SE_FILE_OBJECT, DACL_SECURITY_INFORMATION, NULL, NULL,
                    NULL, NULL, &rights);
    file_finish(self);
    error = error ? error : open_draft(self, rights);
    LocalFree(rights);
    return error;
}

const char *file_write(const file *self, const void *bytes, int64_t count) {
    DWORD put;
    for (int64_t done = 0; done < count; done += put) {
        if (!WriteFile(LongToHandle(self->descriptor), (const char *)bytes + done, part_of(count - done),
                       &put, NULL))
            return last_error();
    }
    return NULL;
}

const char *file_finish(file *self) {
    int written = self->descriptor;
    self->descriptor = -1;
    return written == -1 || CloseHandle(LongToHandle(written)) ? NULL : last_error();
}

/* A reader, a virus scanner or an indexer may hold either file for a moment. */
static bool replace(const file *self) {
    enum { TRIES = 40, PAUSE_MILLISECONDS = 50 };
    wchar_t draft[PATH_MAX], target[PATH_MAX];
    if (!full_path(self->draft, draft) || !full_path(self->target, target))
        return false;
    for (int tries = 1; !MoveFileExW(draft, target, MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH);
         tries++) {
        if (GetLastError() != ERROR_ACCESS_DENIED && GetLastError() != ERROR_SHARING_VIOLATION)
            return false;
        if (tries == TRIES)
            return fail_with(ERROR_SHARING_VIOLATION);
        Sleep(PAUSE_MILLISECONDS);
    }
    return true;
}

const char *file_commit(file *self) {
    const char *error = file_finish(self);
    if (error)
        return error;
    self->descriptor = open_existing(self->draft, GENERIC_WRITE);
    if (self->descriptor == -1 || !FlushFileBuffers(LongToHandle(self->descriptor)) || file_finish(self) ||
        !replace(self))
        return last_error();
    self->draft[0] = '\0';
    open_drafts--;
    return NULL;
}

void file_close(file *self) {
    wchar_t draft[PATH_MAX];
    if (self->descriptor != -1)
        CloseHandle(LongToHandle(self->descriptor));
    if (self->draft[0]) {
        if (full_path(self->draft, draft))
            DeleteFileW(draft);
        open_drafts--;
    }
    *self = (file){.descriptor = -1};
}

#endif
