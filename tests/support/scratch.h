/* A temporary folder for each test, and assertions on status codes. */
#ifndef TESTS_SUPPORT_SCRATCH_H
#define TESTS_SUPPORT_SCRATCH_H

#include <chunkpoint/status.h>
#include <criterion/criterion.h>
#include <string.h>

/* The path of `name` in this test's folder, under $TMPDIR or /tmp. The folder is made at the first
 * call. When the test passes or fails, the folder is removed; the strings last until then. */
const char *scratch_path(const char *name);

/* The same under another parent, such as /dev/shm. */
const char *scratch_path_in(const char *parent, const char *name);

/* Formats a string that lasts until the test ends. */
const char *scratch_format(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Writes a file, whose folder must exist. */
void scratch_write(const char *path, const void *bytes, size_t size);

/* Removes a file, or a folder with all that it holds. */
void scratch_remove(const char *path);

void scratch_check_status(int got, int wanted, const char *words, const char *call,
                          const char *file, int line);

/* These end the test on failure, showing the call, its status and its message. */
#define expect_ok(call) scratch_check_status((call), CKPT_OK, "", #call, __FILE__, __LINE__)
#define expect_error(call, status, words) \
    scratch_check_status((call), (status), (words), #call, __FILE__, __LINE__)

#endif
