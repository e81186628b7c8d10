/* Criterion runs each test in a process of its own, so "this test" is "this process". */
#include "tests/support/scratch.h"

#include <ftw.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Plain malloc throughout: tests of the library's allocator must not see these. */
struct kept_text {
    struct kept_text *next;
    char *text;
    bool is_folder;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct kept_text *kept;
static pid_t owner;

static int remove_one(const char *path, const struct stat *info, int type, struct FTW *where)
{
    (void)info;
    (void)type;
    (void)where;
    remove(path);
    return 0;
}

void scratch_remove(const char *path)
{
    nftw(path, remove_one, 16, FTW_DEPTH | FTW_PHYS);
}

/* A child that a test forked leaves the folders to its parent. */
__attribute__((destructor)) static void remove_folders(void)
{
    for (const struct kept_text *item = kept; item && owner == getpid(); item = item->next)
        if (item->is_folder)
            scratch_remove(item->text);
}

static const char *keep(char *text, bool is_folder)
{
    struct kept_text *item = malloc(sizeof *item);
    if (!item || !text)
        abort();
    *item = (struct kept_text){.next = kept, .is_folder = is_folder};
    item->text = text;
    kept = item;
    return text;
}

const char *scratch_format(const char *format, ...)
{
    char *text;
    va_list args;
    va_start(args, format);
    if (vasprintf(&text, format, args) < 0)
        abort();
    va_end(args);
    pthread_mutex_lock(&lock);
    keep(text, false);
    pthread_mutex_unlock(&lock);
    return text;
}

/* NULL if the folder cannot be made. */
static const char *find_or_make_folder(const char *pattern)
{
    for (const struct kept_text *item = kept; item; item = item->next)
        if (item->is_folder && strncmp(item->text, pattern, strlen(pattern) - 6) == 0)
            return item->text;
    char *folder = strdup(pattern);
    if (!folder || !mkdtemp(folder)) {
        free(folder);
        return NULL;
    }
    if (!owner)
        owner = getpid();
    return keep(folder, true);
}

const char *scratch_path_in(const char *parent, const char *name)
{
    char *real = realpath(parent, NULL);
    const char *pattern = scratch_format("%s/chunkpoint-test-XXXXXX", real ? real : parent);
    free(real);
    pthread_mutex_lock(&lock);
    const char *folder = find_or_make_folder(pattern);
    pthread_mutex_unlock(&lock);
    cr_assert_not_null(folder, "cannot make a folder in %s", parent);
    return scratch_format("%s%s%s", folder, *name ? "/" : "", name);
}

const char *scratch_path(const char *name)
{
    const char *parent = getenv("TMPDIR");
    return scratch_path_in(parent && *parent ? parent : "/tmp", name);
}

void scratch_write(const char *path, const void *bytes, size_t size)
{
    FILE *file = fopen(path, "wbe");
    bool written = file && (size == 0 || fwrite(bytes, size, 1, file) == 1);
    bool closed = file && fclose(file) == 0;
    cr_assert(written && closed, "cannot write %s", path);
}

void scratch_check_status(int got, int wanted, const char *words, const char *call,
                          const char *file, int line)
{
    const char *message = got == CKPT_OK ? "" : ckpt_error_message();
    if (got == wanted && strstr(message, words))
        return;
    const char *text =
        scratch_format("%s:%d: %s gave %s \"%s\", not %s \"%s\"", file, line, call,
                       ckpt_status_name(got), message, ckpt_status_name(wanted), words);
    /* Criterion hangs if a child that the test forked tries to report to it. */
    if (owner != 0 && owner != getpid()) {
        fprintf(stderr, "%s\n", text);
        _exit(1);
    }
    cr_assert_fail("%s", text);
}
